"""The self-check fails if vLLM computes something other than kvblend assumes."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from kvblend.chunk import as_token_ids
from kvblend.errors import UnsupportedError
from tests.connectors.vllm.helpers import A
from tests.utils.engines import start_offline_engine
from tests.utils.models import ARCHITECTURES, save_tiny_model

pytestmark = pytest.mark.vllm

TOKEN_IDS = as_token_ids(A)


def skip_after_exception(layer):
    """Like vLLM's weight offloaders, this wrapper is lost when an exception passes through it."""
    original_forward = layer.forward

    def forward(*args, **kwargs):
        layer.forward = lambda *args, **kwargs: -original_forward(*args, **kwargs)
        output = original_forward(*args, **kwargs)
        layer.forward = forward
        return output

    return patch.object(layer, "forward", forward)


class TestRunningEngine:
    """On Gemma 2, whose layers differ in their window and have a soft cap."""

    @pytest.fixture(scope="class")
    @staticmethod
    def offline_engine(tmp_path_factory):
        model_type, overrides = ARCHITECTURES["gemma2"]
        overrides = overrides | {"sliding_window": 600, "attn_logit_softcapping": 50.0}
        model = save_tiny_model(tmp_path_factory.mktemp("model"), model_type, overrides)
        with start_offline_engine(model, block_size=128) as engine:
            yield engine

    @pytest.fixture
    def engine(self, offline_engine):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        with torch.inference_mode():
            yield get_kv_transfer_group()._engine

    @pytest.fixture
    def run_check(self, engine):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        from kvblend_vllm.worker.self_check import check_against_vllm

        kv_cache = get_kv_transfer_group()._worker._kv_cache
        block_ids = [range(7, 0, -1), range(14, 7, -1)]
        return lambda: check_against_vllm(engine, kv_cache, block_ids, TOKEN_IDS)

    def test_an_unchanged_engine_passes_without_a_warning(self, run_check):
        with patch("kvblend_vllm.worker.self_check.logger") as logger:
            run_check()
        assert not logger.warning.called

    @pytest.mark.parametrize(
        ("layer_index", "changes"),
        [
            (0, {"window": None}),
            (0, {"window": 601}),
            (2, {"window": 599}),
            (3, {"window": 800}),
            (1, {"soft_cap": None}),
            (3, {"scale": 0.07}),
        ],
    )
    def test_a_wrong_spec_of_any_layer_fails(self, engine, run_check, layer_index, changes):
        specs = list(engine.attention_specs)
        specs[layer_index] = replace(specs[layer_index], **changes)
        with (
            patch.object(engine, "attention_specs", specs),
            pytest.raises(
                UnsupportedError, match=rf"self-check failed.*\b{layer_index}\..*differs"
            ),
        ):
            run_check()

    def test_a_model_that_depends_on_the_steps_metadata_fails(self, engine, run_check):
        from vllm.forward_context import get_forward_context

        def negate_in_steps(module, inputs, output):
            return -output if get_forward_context().attn_metadata else output

        with (
            engine.model.register_forward_hook(negate_in_steps),
            pytest.raises(UnsupportedError, match="outside the attention layers"),
        ):
            run_check()

    def test_a_failure_on_another_rank_fails_this_one(self, engine, run_check):
        with (
            patch.object(engine, "all_reduce_sum", lambda values: values + 1),
            pytest.raises(UnsupportedError, match="another TP rank"),
        ):
            run_check()

    def test_a_backend_that_cannot_be_called_fails_only_an_untested_version(
        self, engine, run_check
    ):
        with patch.object(engine, "create_native_prefill", side_effect=TypeError):
            run_check()
            with (
                patch("kvblend_vllm.compat.common.__version__", "0.99.0"),
                pytest.raises(UnsupportedError, match="cannot be called"),
            ):
                run_check()

    def test_a_model_that_an_early_stop_damages_fails(self, engine):
        from kvblend_vllm.worker.self_check import ModelIntegrityCheck

        ModelIntegrityCheck(engine, TOKEN_IDS).check_early_stops()
        with (
            skip_after_exception(engine.attention_layers[-1]),
            pytest.raises(UnsupportedError, match="output changed"),
        ):
            ModelIntegrityCheck(engine, TOKEN_IDS).check_early_stops()

    def test_a_model_that_passes_no_keys_is_refused(self, engine):
        from kvblend_vllm.worker.self_check import ModelIntegrityCheck

        layer = engine.attention_layers[0]
        forward = layer.forward
        with (
            patch.object(layer, "forward", lambda query, *_: forward(query, None, None)),
            pytest.raises(UnsupportedError, match="no keys"),
        ):
            ModelIntegrityCheck(engine, TOKEN_IDS)

    @pytest.fixture
    def check_salting(self, offline_engine):
        from kvblend_vllm.scheduler.self_check import check_hash_salting

        block_pool = offline_engine.scheduler.kv_cache_manager.block_pool
        return lambda: check_hash_salting(offline_engine.llm.llm_engine.vllm_config, block_pool)

    def test_salting_fails_if_a_hash_does_not_depend_on_its_predecessor(self, check_salting):
        from vllm.v1.core import kv_cache_utils

        check_salting()
        hash_block = kv_cache_utils.hash_block_tokens

        def hash_without_parent(function, _, *args):
            return hash_block(function, None, *args)

        with (
            patch.object(kv_cache_utils, "hash_block_tokens", hash_without_parent),
            pytest.raises(UnsupportedError, match=r"no salt hits blocks \[0, 2, 3, 4\]"),
        ):
            check_salting()

    def test_salting_fails_if_generation_hashes_the_prompt_again(self, check_salting):
        from vllm.v1.request import Request

        append = Request.append_output_token_ids

        def rehash(request, token_ids):
            request.block_hashes.clear()
            append(request, token_ids)

        with (
            patch.object(Request, "append_output_token_ids", rehash),
            pytest.raises(UnsupportedError, match="does not isolate"),
        ):
            check_salting()


def test_a_window_that_only_the_kernel_knows_stops_start_up(tmp_path, monkeypatch):
    from kvblend_vllm.compat.layers import get_attention_spec

    monkeypatch.setattr(
        "kvblend_vllm.worker.engine.get_attention_spec",
        lambda *args: replace(get_attention_spec(*args), window=None),
    )
    model = save_tiny_model(tmp_path, *ARCHITECTURES["mistral"], layers=1)
    with pytest.raises(UnsupportedError, match="has a mask"), start_offline_engine(model):
        pass


def test_a_salt_without_effect_stops_start_up(tiny_model, monkeypatch):
    monkeypatch.setattr("kvblend_vllm.scheduler.self_check.salt_block_hash", lambda *_: None)
    with (
        pytest.raises(UnsupportedError, match="does not isolate"),
        start_offline_engine(tiny_model),
    ):
        pass
