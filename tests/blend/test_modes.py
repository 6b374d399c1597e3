"""Start-up uses an execution mode, or an adapter, only if it is correct and faster."""

import logging

import numpy as np
import pytest
import torch

from kvblend.blend import modes, tuning
from kvblend.blend.batch import BatchAttention
from kvblend.blend.rope import measure_ropes
from kvblend.blend.runner import ForwardRunner
from kvblend.errors import UnsupportedError
from kvblend_attention.sdpa import SdpaAdapter
from tests.attention.toy_engine import ToyEngine

TOKEN_IDS = np.arange(90, dtype=np.int32)


def make_engine(engine_class=ToyEngine):
    engine = engine_class(torch.device("cpu"), torch.float32)
    return engine, engine.allocate_cache(200)


class CompiledEngine(ToyEngine):
    is_compiled = True

    def forward(self, *inputs, use_compiled, **options):
        return (self.forward_compiled if use_compiled else super().forward)(*inputs)

    def forward_compiled(self, *inputs):
        return super().forward(*inputs)


class WrongPositionsEngine(CompiledEngine):
    def forward_compiled(self, token_ids, positions, *callbacks):
        return super().forward_compiled(token_ids, positions * 2, *callbacks)


class NoAttentionEngine(CompiledEngine):
    def forward_compiled(self, token_ids, positions, *callbacks):
        return torch.ones(len(token_ids), 64)


class RaisingEngine(CompiledEngine):
    def forward_compiled(self, token_ids, positions, *callbacks):
        raise TypeError("traced with other arguments")


@pytest.mark.parametrize(
    ("engine_class", "compiled_seconds", "expected_mode", "expected_message"),
    [
        (
            CompiledEngine,
            0.5,
            "compiled",
            "uses the compiled model: 500.0 ms per forward pass, versus 1000",
        ),
        (CompiledEngine, 2, "eager", "does not use the compiled model: 2000.0 ms per forward pass"),
        (WrongPositionsEngine, 0.5, "eager", "keys and values differ"),
        (NoAttentionEngine, 0.5, "eager", "keys and values differ"),
        (RaisingEngine, 0.5, "eager", "traced with other arguments"),
    ],
)
def test_the_compiled_model_must_be_equal_and_faster(
    engine_class, compiled_seconds, expected_mode, expected_message, monkeypatch, caplog
):
    def measure_forward(runner, *_):
        return compiled_seconds if runner.executor.is_compiled else 1

    monkeypatch.setattr(modes, "measure_forward", measure_forward)
    engine, scratch = make_engine(engine_class)
    runner = ForwardRunner(engine, [SdpaAdapter])
    with caplog.at_level(logging.INFO, "kvblend"):
        modes.select_execution_mode(runner, scratch, TOKEN_IDS)
    assert runner.executor.mode == expected_mode
    assert expected_message in caplog.text


class HighPriorityAdapter(SdpaAdapter):
    @classmethod
    def list_variants(cls, *_):
        return [SmallTilesAdapter, LargeTilesAdapter]


class SmallTilesAdapter(HighPriorityAdapter): ...


class LargeTilesAdapter(HighPriorityAdapter): ...


class ZeroOutputAdapter(SdpaAdapter):
    def attend(self, layer, spec, queries, out):
        out.zero_()


class RaisingAdapter(SdpaAdapter):
    def attend(self, layer, spec, queries, out):
        raise RuntimeError("out of shared memory")


@pytest.fixture
def select_adapter(monkeypatch, tmp_path):
    """Runs the adapters' real kernels, but replaces the measured times with `seconds`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    original_measure_attention = tuning.measure_attention

    def select(adapters, seconds):
        def measure_attention(engine, batch, *arguments, **keywords):
            original_measure_attention(engine, batch, *arguments, **keywords)
            return seconds[batch.adapter]

        monkeypatch.setattr(tuning, "measure_attention", measure_attention)
        monkeypatch.setattr(tuning, "list_usable_adapters", lambda *_: adapters)
        engine, scratch = make_engine()
        (group,), (rope,) = engine.layout.groups, measure_ropes(engine, [3, 4])
        return tuning.select_adapter(engine, group, None, rope, scratch.groups[0])

    return select


@pytest.mark.parametrize(
    ("sdpa_seconds", "expected"), [(0.95, LargeTilesAdapter), (0.8, SdpaAdapter)]
)
def test_the_fastest_variant_is_selected_and_priority_breaks_near_ties(
    select_adapter, sdpa_seconds, expected
):
    seconds = {SmallTilesAdapter: 1.01, LargeTilesAdapter: 1, SdpaAdapter: sdpa_seconds}
    assert select_adapter([HighPriorityAdapter, SdpaAdapter], seconds) is expected


def test_an_adapter_that_is_wrong_or_fails_is_skipped(select_adapter):
    seconds = {ZeroOutputAdapter: 0.1, RaisingAdapter: 0.1, SdpaAdapter: 1}
    assert select_adapter([RaisingAdapter, ZeroOutputAdapter, SdpaAdapter], seconds) is SdpaAdapter


def test_a_failed_self_check_falls_back_to_the_next_adapter(select_adapter, caplog):
    assert (
        select_adapter([ZeroOutputAdapter, SdpaAdapter], {ZeroOutputAdapter: 0.1, SdpaAdapter: 1})
        is SdpaAdapter
    )
    assert "kvblend does not use ZeroOutputAdapter: self-check failed" in caplog.text


def test_the_self_check_error_is_raised_if_no_adapter_remains(select_adapter):
    with pytest.raises(UnsupportedError, match="self-check failed"):
        select_adapter([ZeroOutputAdapter], {})


def test_an_engine_with_graphs_times_only_capturable_adapters(select_adapter, monkeypatch):
    class CapturableBatch(BatchAttention):
        is_capturable = True

    monkeypatch.setattr(ToyEngine, "allows_cuda_graphs", True)
    for adapter in (HighPriorityAdapter, ZeroOutputAdapter):
        monkeypatch.setattr(adapter, "create_batch", classmethod(CapturableBatch))
    seconds = {SmallTilesAdapter: 9, LargeTilesAdapter: 8, SdpaAdapter: 1}
    assert select_adapter([SdpaAdapter, HighPriorityAdapter], seconds) is LargeTilesAdapter
    assert select_adapter([SdpaAdapter, ZeroOutputAdapter], seconds) is SdpaAdapter


def test_timings_are_cached_and_a_corrupt_cache_is_measured_again(select_adapter, tmp_path):
    assert (
        select_adapter([HighPriorityAdapter], {SmallTilesAdapter: 1, LargeTilesAdapter: 2})
        is SmallTilesAdapter
    )
    assert (
        select_adapter([HighPriorityAdapter], {SmallTilesAdapter: 2, LargeTilesAdapter: 1})
        is SmallTilesAdapter
    )
    (path,) = tmp_path.rglob("*.json")
    path.write_text(path.read_text()[:-3])
    assert (
        select_adapter([HighPriorityAdapter], {SmallTilesAdapter: 2, LargeTilesAdapter: 1})
        is LargeTilesAdapter
    )
