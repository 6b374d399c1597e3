"""What `kvblend_vllm.compat` assumes of vLLM, checked on real vLLM."""

import inspect
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from kvblend.config import Settings
from kvblend.errors import UnsupportedError
from kvblend_vllm.compat import common, forward, kv_cache_groups, layers, offline, scheduler, worker
from tests.connectors.vllm.helpers import (
    A,
    assert_implements,
)
from tests.utils.engines import (
    start_offline_engine,
)
from tests.utils.models import ARCHITECTURES, load_smol_tokenizer, make_tiny_model, save_tiny_model

pytestmark = pytest.mark.vllm


def test_the_incompatible_compiler_passes_exist():
    from vllm.config import PassConfig

    names = [name for name in worker.INCOMPATIBLE_PASSES if hasattr(PassConfig(), name)]
    assert names == list(worker.INCOMPATIBLE_PASSES)


def test_offloaders_that_wrap_each_layers_forward_are_recognised(monkeypatch):
    from vllm.model_executor.offloader import NoopOffloader, PrefetchOffloader, UVAOffloader

    def is_recognised(offloader):
        monkeypatch.setattr(worker, "get_offloader", lambda: offloader)
        return worker.offloads_weights_in_forward()

    assert not is_recognised(NoopOffloader())
    assert is_recognised(PrefetchOffloader.__new__(PrefetchOffloader))  # its constructor needs CUDA
    offloader = UVAOffloader(2**20)
    assert (offloader.cpu_offload_bytes, is_recognised(offloader)) == (0, False)
    assert isinstance(offloader.uva_offloading, bool)
    offloader.cpu_offload_bytes = 1
    for offloader.uva_offloading in (False, True):
        assert is_recognised(offloader) != offloader.uva_offloading


@pytest.mark.official
def test_the_attributes_of_chunked_masks_and_fused_kv_writes_exist():
    """Only GPU backends and models set them."""
    from vllm.model_executor.layers.attention import Attention

    assert "self.kv_cache_update_bypass = " in inspect.getsource(Attention)
    source_path = Path(find_spec("vllm.v1.attention.backends.triton_attn").origin)
    assert "self.chunk_lookback = " in source_path.read_text()


def test_no_model_is_found_outside_a_worker():
    with pytest.raises(UnsupportedError, match="cannot find the model"):
        worker.find_model_runner()


def test_the_jit_monitor_is_suspended_and_restored(monkeypatch):
    knobs = pytest.importorskip("triton.knobs")
    monkeypatch.setattr(worker, "HAS_TRITON", True)
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", print)
    with worker.allow_jit_compilation():
        assert knobs.runtime.jit_post_compile_hook is None
    assert knobs.runtime.jit_post_compile_hook is print


def test_graph_capture_takes_a_context_with_a_stream():
    """The capture itself needs a GPU."""
    from vllm.distributed import GroupCoordinator

    with patch.object(GroupCoordinator, "graph_capture", autospec=True) as graph_capture:
        group = GroupCoordinator.__new__(GroupCoordinator)
        with patch.object(worker, "get_tp_group", lambda: group):
            worker.enter_graph_capture(stream := object())
    assert graph_capture.call_args.args[1].stream is stream


@pytest.mark.official
def test_device_memory_is_reserved_before_an_extensible_cache_is_sized(tiny_model):
    from vllm.v1.worker.extensible_kv_cache import kv_cache_export_handle_types

    from kvblend_vllm.worker.memory_reservation import WORKSPACE_BYTES, MemoryReservation

    with (
        start_offline_engine(tiny_model, {"device_gib": 1}) as engine,
        patch("kvblend_vllm.connector.MEMORY_RESERVATION", MemoryReservation()) as reservation,
    ):
        # A CUDA worker calls this before it profiles, and may again once the connector exists.
        kv_cache_export_handle_types(engine.llm.llm_engine.vllm_config)
        assert reservation.tensor.nbytes == 2**30 + WORKSPACE_BYTES
        reservation.release(Settings(device_gib=1), reservation.tensor.device)
        kv_cache_export_handle_types(engine.llm.llm_engine.vllm_config)
        assert reservation.tensor is None


class TestRunningEngine:
    """On Gemma 2, whose layers differ in their window and have a soft cap."""

    @pytest.fixture(scope="class")
    @staticmethod
    def found():
        """What `register_kv_caches` found."""
        return {}

    @pytest.fixture(scope="class")
    @staticmethod
    def engine(tmp_path_factory, found):
        from kvblend_vllm.connector import KVBlendConnector

        register_kv_caches = KVBlendConnector.register_kv_caches

        def record(connector, kv_caches):
            found.update(
                model=worker.find_model_runner().get_model(), config=worker.get_engine_config()
            )
            found.update(model_runner=worker.find_model_runner())
            register_kv_caches(connector, kv_caches)

        model = save_tiny_model(tmp_path_factory.mktemp("model"), *ARCHITECTURES["gemma2"])
        with (
            patch.object(KVBlendConnector, "register_kv_caches", record),
            start_offline_engine(model, block_size=128) as engine,
        ):
            yield engine

    @pytest.fixture
    def config(self, engine):
        return engine.llm.llm_engine.vllm_config

    @pytest.fixture
    def attention_layers(self, config, found):
        target_layers, draft_layers = layers.list_attention_layers(config, found["model"])
        assert not draft_layers
        return target_layers

    def test_the_model_and_the_config_are_found(self, engine, config, found):
        assert engine.llm.apply_model(id) == [id(found["model"])]
        assert found["config"].kv_transfer_config == config.kv_transfer_config
        assert not worker.can_call_compiled(found["model"], config)
        assert not worker.uses_cuda_graphs(config)
        assert common.load_tokenizer(config).encode("a b") == load_smol_tokenizer().encode("a b")

    def test_the_worker_starts_before_the_first_step(self, engine):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        assert hasattr(get_kv_transfer_group(), "_worker")

    def test_the_kv_cache_manager(self, engine, config):
        manager = engine.scheduler.kv_cache_manager
        assert_implements(scheduler.get_block_pool(manager), scheduler.BlockPool)
        kv_cache_config = engine.scheduler.kv_cache_config
        assert kv_cache_groups.BlockSizes.from_config(kv_cache_config).sizes == (128, 128)
        assert sorted(kv_cache_groups.get_group_ids(kv_cache_config).values()) == [0, 0, 1, 1]
        assert sorted(scheduler.list_skipped_tokens(manager, 1000)) == [0, 1000 - 47]

    def test_the_prefix_lookup_gives_each_groups_blocks(self, engine):
        engine.generate(A * 2, enabled=False)
        offline.add_request(engine.llm, "request", *engine.make_request(A * 2, max_tokens=1))
        (request,), manager = engine.scheduler.requests.values(), engine.scheduler.kv_cache_manager
        blocks, num_tokens = scheduler.find_prefix_blocks(manager, request)
        group = scheduler.CachedGroup(manager, (128, 128))
        assert list(map(group.is_cached, group.get_hashes(request))) == [True] * 3
        engine.drain_background_jobs()
        assert num_tokens == 384
        is_null = sorted([block.is_null for block in each] for each in blocks)
        assert is_null == [[False, False, False], [True, True, False]]

    def test_the_tensor_parallel_group(self, engine):
        group = worker.get_tensor_parallel_group()
        assert_implements(group, worker.TpGroup)
        assert worker.is_in_worker()
        assert (group.rank_in_group, group.world_size, group.cpu_group.size()) == (0, 1, 1)

    def test_the_attention_layers(self, config, attention_layers):
        specs = [layers.get_attention_spec(layer, config) for layer in attention_layers]
        assert [spec.window for spec in specs] == [48, None, 48, None]
        for layer, spec in zip(attention_layers, specs, strict=True):
            assert_implements(layer, layers.AttentionLayer)
            assert (spec.heads, spec.kv_heads, spec.head_size) == (4, 2, 32)
            assert (spec.scale, spec.soft_cap) == (256**-0.5, 0.5)
            assert layer.kv_cache.shape[1::2] == (2, 64)
            assert [float(scale) for scale in layers.get_kv_scales(layer)] == [1, 1]
            assert layers.can_write_kv_cache(layer)
            assert layers.get_backend_name(layer)
            assert float(layers.get_query_scale(layer)) == 1
            assert not layers.has_alibi(layer)
            assert not layers.has_chunk_lookback(layer)
            assert not layers.bypasses_kv_cache_update(layer)

    def test_a_write_changes_only_the_block_of_its_slot(self, attention_layers):
        layer = attention_layers[0]
        layer.kv_cache.zero_()
        slot_mapping = torch.tensor([layer.kv_cache.shape[2] + 5])
        layers.write_kv_cache(layer, torch.ones(1, 2, 32), 2 * torch.ones(1, 2, 32), slot_mapping)
        assert layer.kv_cache[1].sum() == layer.kv_cache.sum() == 3 * 2 * 32

    @torch.inference_mode()
    def test_call_model_routes_attention_to_the_callback(self, config, found, attention_layers):
        before = [layer.kv_cache.clone() for layer in attention_layers]
        token_ids, layer_indices = torch.tensor(A[:1]), []

        def attend_to_self(layer_index, queries, keys, values, out):
            layer_indices.append(layer_index)
            out.copy_(values.repeat_interleave(2, dim=1))

        caller = forward.ModelCaller(found["model"], config, attention_layers, {}, [])
        hidden_states = caller.call(
            token_ids, torch.tensor([0]), attend_to_self, None, token_ids, skip_compiled=True
        )
        assert layer_indices == [0, 1, 2, 3]
        expected = make_tiny_model(*ARCHITECTURES["gemma2"])(token_ids[None]).logits[0]
        actual = worker.compute_logits(found["model"], hidden_states)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
        torch.testing.assert_close(
            [layer.kv_cache for layer in attention_layers], before, equal_nan=True
        )

    @torch.inference_mode()
    def test_native_prefills_of_one_sequence_equal_transformers(self, config, found):
        block_tables = {0: (torch.tensor([3, 1]), 128), 1: (torch.tensor([4, 2]), 128)}
        token_ids = torch.tensor(A)
        for start, end in ((0, 150), (150, len(A))):
            prefill = forward.NativePrefill(found["model_runner"], config, block_tables, start, end)
            hidden_states = prefill.call_model(found["model"], token_ids[start:end])
        model = make_tiny_model(*ARCHITECTURES["gemma2"])
        model.set_attn_implementation("eager")  # the only one with a soft cap
        actual = worker.compute_logits(found["model"], hidden_states)
        torch.testing.assert_close(
            actual, model(token_ids[None]).logits[0, 150:], atol=5e-3, rtol=0
        )

    def test_add_request_runs_no_step(self, engine):
        offline.add_request(engine.llm, "request", *engine.make_request(A, max_tokens=1))
        assert [request.num_computed_tokens for request in engine.scheduler.requests.values()] == [
            0
        ]
        engine.drain_background_jobs()
        assert not engine.llm.llm_engine.has_unfinished_requests()

    def test_trace_replay_needs_the_newer_model_runner(self, config):
        assert offline.can_replay_traces() == getattr(config, "use_v2_model_runner", True)
