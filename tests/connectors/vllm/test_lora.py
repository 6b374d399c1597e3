"""Blends on an engine with `--enable-lora`, for the base model and for adapters."""

import shutil
from contextlib import suppress
from itertools import count
from unittest.mock import patch

import pytest

from kvblend.blend.engine import StopForward
from kvblend.errors import UnsupportedError
from kvblend.matching.chunking import split_document
from kvblend.matching.namespace import get_preamble_token_ids
from kvblend.planning.audit_policy import AuditPolicy
from tests.connectors.vllm.helpers import RATIO, A, B, C, get_blender, get_worker, make_prompt
from tests.utils.engines import IS_NATIVE, LINEAR_COST, assert_same_output, start_offline_engine
from tests.utils.lora import bind_lora, save_lora
from tests.utils.models import random_token_ids

pytestmark = pytest.mark.vllm

SEEDS, LORA_IDS = count(), count(1)


def make_lora_request(path, **fields):
    from vllm.lora.request import LoRARequest

    lora_id = next(LORA_IDS)
    return LoRARequest(f"adapter-{lora_id}", lora_id, str(path), **fields)


def count_matched_tokens(engine, lora, *documents):
    prompt = make_prompt(*documents, seed=next(SEEDS))
    return bind_lora(engine, lora).generate(prompt, max_tokens=1, **RATIO).usage["matched_tokens"]


def generate_exactly(engine, lora, prompt):
    """vLLM's own result. The salt keeps the prompt out of other requests' prefix cache."""
    return bind_lora(engine, lora).generate(prompt, enabled=False, salt=f"exact-{next(SEEDS)}")


def send_operation(engine, lora, **options):
    return bind_lora(engine, lora).generate([1], max_tokens=1, **options).usage


@pytest.fixture(scope="module")
def loras(tiny_model, tmp_path_factory):
    """The base model, and two adapters."""
    paths = (save_lora(tmp_path_factory.mktemp("lora"), tiny_model, seed) for seed in (1, 2))
    return [None, *map(make_lora_request, paths)]


@pytest.fixture(scope="module")
def disk_path(tmp_path_factory):
    return tmp_path_factory.mktemp("chunks")


def start_engine(model, disk_path, max_loras, **settings):
    settings["disk_path"] = str(disk_path)
    return start_offline_engine(
        model, settings, LINEAR_COST, enable_lora=True, max_loras=max_loras, max_lora_rank=8
    )


def store_passages(engine, loras):
    for lora in loras:
        bind_lora(engine, lora).store([A, B])


def check_mixed_batch(engine, loras):
    """Blends run between the steps of requests that decode with another adapter."""
    batch_loras = [loras[1], *loras, *loras]
    prompts = [make_prompt(B, A, seed=next(SEEDS)) for _ in batch_loras]
    options = [{"enabled": False}] + [{"recompute_ratio": 1.0}] * (len(prompts) - 1)
    requests = [
        engine.make_request(prompt, **each) for prompt, each in zip(prompts, options, strict=True)
    ]
    replies = bind_lora(engine, batch_loras).generate_batch(requests)
    assert all(reply.usage["matched_tokens"] > 380 for reply in replies[1:])
    for lora, prompt, reply in zip(batch_loras, prompts, replies, strict=True):
        # In a mixed batch, the CPU kernels of vLLM 0.32 apply an adapter to the base model's rows.
        if lora or not IS_NATIVE:
            assert_same_output(reply, generate_exactly(engine, lora, prompt))


class TestOneSlot:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tiny_model, disk_path, loras):
        with start_engine(tiny_model, disk_path, 1) as engine:
            store_passages(engine, loras)
            yield engine

    def test_blends_equal_stock_at_ratio_1_and_leave_exact_requests_exact(self, engine, loras):
        prompt, first_logprobs = make_prompt(B, A, seed=next(SEEDS)), []
        for lora in loras:
            expected, bound = generate_exactly(engine, lora, prompt), bind_lora(engine, lora)
            blended = bound.generate(prompt, recompute_ratio=0.0)
            assert blended.usage["matched_tokens"] > 380
            assert blended.logprobs != pytest.approx(expected.logprobs, abs=2e-3)
            recomputed = bound.generate(prompt, recompute_ratio=1.0)
            assert recomputed.usage["recomputed_tokens"] > 300
            assert_same_output(recomputed, expected)
            assert_same_output(bound.generate(prompt, enabled=False), expected)
            first_logprobs.append(round(expected.logprobs[0], 1))
        assert len(set(first_logprobs)) == len(loras)

    def test_only_the_base_model_uses_the_context_offset(self, engine, loras):
        prompt = make_prompt(B, A, seed=next(SEEDS))
        for lora in loras[:2]:
            replies = []
            for context_offset in (get_blender().context_offset, None):
                assert engine.llm.reset_prefix_cache()
                with patch.object(get_blender(), "context_offset", context_offset):
                    replies.append(bind_lora(engine, lora).generate(prompt, quality="fast"))
            assert all(reply.usage["matched_tokens"] > 380 for reply in replies)
            is_same = replies[0].logprobs == pytest.approx(replies[1].logprobs, abs=1e-4)
            assert is_same == (lora is not None)

    def test_chunks_are_encoded_with_their_adapter(self, engine, loras):
        """After its own preamble, a chunk's KV is exact."""
        tokenizer = engine.llm.get_tokenizer()
        (chunk,) = split_document(A, tokenizer, len(A))
        preamble = get_preamble_token_ids("passage", tokenizer)
        prompt = [*preamble.tolist(), *chunk.tolist(), *random_token_ids(12, 0)]
        for lora in loras:
            reply = bind_lora(engine, lora).generate(prompt, recompute_ratio=0.0)
            assert reply.usage["matched_tokens"] - reply.usage["recomputed_tokens"] > 190
            assert_same_output(reply, generate_exactly(engine, lora, prompt))

    def test_a_mixed_batch_equals_stock(self, engine, loras):
        check_mixed_batch(engine, loras)

    def test_a_pass_restores_the_adapter_and_the_mapping_of_the_step(self, engine, loras):
        import torch

        bind_lora(engine, loras[1]).generate(A[:5], max_tokens=1, enabled=False)
        vllm_engine = get_worker()._engine
        manager = vllm_engine.lora_manager._manager
        layer = next(each for name, each in manager.modules.items() if name.endswith("o_proj"))
        inputs = torch.ones(5, 128)
        expected, adapters = layer.apply(inputs), manager.list_adapters()
        other = get_worker()._lora_resolver.resolve(loras[2]).model
        for lora in (other, None):
            with torch.inference_mode(), suppress(StopForward), vllm_engine.apply_lora(lora, 3):
                assert not layer.apply(inputs[:3]).allclose(expected[:3], atol=0.01)
                raise StopForward
            assert layer.apply(inputs).equal(expected)
            assert manager.list_adapters() == adapters

    def test_only_adapters_with_equal_content_share_chunks(
        self, engine, loras, tiny_model, tmp_path
    ):
        bind_lora(engine, loras[1]).store([C])
        copy = make_lora_request(shutil.copytree(loras[1].lora_path, tmp_path / "copy"))
        scaled = make_lora_request(save_lora(tmp_path / "scaled", tiny_model, 1, lora_alpha=4))
        hits = [count_matched_tokens(engine, lora, C) > 0 for lora in (*loras, copy, scaled)]
        assert hits == [False, True, False, True, False]

    def test_chunks_follow_the_weights_that_vllm_applies(self, engine, loras, tiny_model, tmp_path):
        from msgspec.structs import replace

        lora = make_lora_request(save_lora(tmp_path, tiny_model, 1))
        assert count_matched_tokens(engine, lora, A)
        # vLLM keeps the loaded weights until it is told to reload them, or evicts them.
        save_lora(tmp_path / "new", tiny_model, 3)
        for path in (tmp_path / "new").iterdir():
            path.replace(tmp_path / path.name)
        assert count_matched_tokens(engine, lora, A)
        assert not count_matched_tokens(engine, replace(lora, load_inplace=True), A)

        prompt = make_prompt(A, seed=next(SEEDS))
        reply = bind_lora(engine, lora).generate(prompt, **RATIO)
        assert reply.usage["reason"] == "blend_failed"
        assert_same_output(reply, generate_exactly(engine, lora, prompt))
        reply = bind_lora(engine, lora).generate(make_prompt(A, seed=next(SEEDS)), **RATIO)
        assert reply.usage["reason"] == "no_match"

        count_matched_tokens(engine, loras[2], A)  # evicts `lora`
        save_lora(tmp_path, tiny_model, 2)
        with patch("kvblend_vllm.scheduler.lora._REFRESH_INTERVAL_SECONDS", 0):
            assert send_operation(engine, lora, list_prefix="a")["names"] == []
            assert count_matched_tokens(engine, lora, A)
            engine.llm.llm_engine.remove_lora(lora.lora_int_id)
            save_lora(tmp_path, tiny_model, 4)
            engine.llm.llm_engine.add_lora(lora)
            bind_lora(engine, lora).generate(C[:20])  # has no hits, but refreshes the digest
            reply = bind_lora(engine, lora).generate(make_prompt(A, seed=next(SEEDS)), **RATIO)
        assert reply.usage["reason"] == "no_match"

    def test_documents_are_listed_per_adapter_and_deleted_under_all(self, engine, loras):
        document = random_token_ids(200, 50)
        for lora in loras[1:]:
            bind_lora(engine, lora).store([document], name="a.md")
        names = [send_operation(engine, lora, list_prefix="a")["names"] for lora in loras]
        assert names == [[], ["a.md"], ["a.md"]]
        send_operation(engine, loras[1], delete=["a.md"], delete_scope="model")
        statuses = [send_operation(engine, lora, check=["a.md"])["documents"] for lora in loras]
        assert [status["tiers"] for (status,) in statuses] == [[], [], ["disk"]]
        assert count_matched_tokens(engine, loras[2], document)
        assert send_operation(engine, None, delete=["a.md"])["deleted_documents"] == 1
        assert not any(count_matched_tokens(engine, lora, document) for lora in loras)

    def test_a_request_whose_digest_times_out_is_exact(self, engine, loras):
        lora, prompt = make_lora_request(loras[1].lora_path), make_prompt(A, seed=next(SEEDS))
        with patch("kvblend_vllm.scheduler.lora._QUERY_TIMEOUT_SECONDS", 0):
            reply = bind_lora(engine, lora).generate(prompt, **RATIO)
        assert reply.usage["reason"] == "lora_failed"
        assert_same_output(reply, generate_exactly(engine, lora, prompt))

    def test_an_mla_model_is_refused(self, engine):
        from kvblend_vllm.validation import check_config

        config = engine.llm.llm_engine.vllm_config
        with (
            patch.object(type(config.model_config), "use_mla", True),
            pytest.raises(UnsupportedError, match="LoRA on an MLA model"),
        ):
            check_config(config)

    def test_a_missing_adapter_raises_the_error_of_stock_vllm(self, engine, tmp_path):
        """The error ends the engine, so this is the last test of the class."""
        from vllm.exceptions import LoRAAdapterNotFoundError

        with pytest.raises(LoRAAdapterNotFoundError):
            count_matched_tokens(engine, make_lora_request(tmp_path / "missing"), A)


class TestTwoSlotsAfterARestart:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tiny_model, disk_path, loras):
        if not any(disk_path.iterdir()):  # the tests of `TestOneSlot` are deselected
            with start_engine(tiny_model, disk_path, 1) as engine:
                store_passages(engine, loras)
        with start_engine(tiny_model, disk_path, 2, learn=True, audit_share=1.0) as engine:
            yield engine

    def test_the_first_request_of_an_adapter_hits_on_disk(self, engine, loras):
        prompt = make_prompt(B, A, seed=next(SEEDS))
        for lora in reversed(loras):
            reply = bind_lora(engine, lora).generate(prompt, explain=True, **RATIO)
            assert [span["tier"] for span in reply.usage["explanation"]["spans"]] == ["disk"] * 2

    def test_a_mixed_batch_equals_stock(self, engine, loras):
        check_mixed_batch(engine, loras)

    def test_text_is_learned_per_adapter(self, engine, loras):
        text = random_token_ids(200, 60)
        for _ in range(2):
            assert not count_matched_tokens(engine, loras[1], text)
            engine.drain_background_jobs()
        hits = [count_matched_tokens(engine, lora, text) > 0 for lora in loras]
        assert hits == [False, True, False]

    def test_an_audit_runs_with_the_adapter(self, engine, loras):
        view = get_worker()._engine.lora_manager
        engine.drain_background_jobs()
        with patch.object(AuditPolicy, "record") as record:
            reply = bind_lora(engine, loras[2]).generate(make_prompt(A, B, seed=next(SEEDS)))
            assert reply.usage["matched_tokens"]
            with patch.object(view, "apply", wraps=view.apply) as apply:
                engine.drain_background_jobs()
        assert {call.args[0].id for call in apply.call_args_list} == {loras[2].lora_int_id}
        assert record.call_args.args[1] > 0

    def test_an_adapter_that_disappears_before_its_blend_raises_the_error_of_stock_vllm(
        self, engine, loras, tmp_path
    ):
        """The error ends the engine, so this is the last test of the class."""
        from vllm.exceptions import LoRAAdapterNotFoundError

        lora = make_lora_request(shutil.copytree(loras[1].lora_path, tmp_path / "copy"))
        assert count_matched_tokens(engine, lora, A)
        engine.drain_background_jobs()
        engine.llm.llm_engine.remove_lora(lora.lora_int_id)
        shutil.rmtree(lora.lora_path)
        with pytest.raises(LoRAAdapterNotFoundError):
            count_matched_tokens(engine, lora, A)
