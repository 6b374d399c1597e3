"""Functions that run in the workers of a pipeline, and a worker extension that breaks one stage."""

from dataclasses import replace
from unittest.mock import patch

import torch
from vllm.distributed import get_pp_group
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvblend.blend import startup
from kvblend.blend.executor import Executor
from kvblend.blend.rope import measure_ropes


def use_linear_cost(worker):
    """What `start_offline_engine` does with a `cost_profile`, which other processes do not see."""
    from tests.utils.engines import LINEAR_COST

    patch("kvblend.blend.startup.BlendRuntime.cost_profile", LINEAR_COST).start()
    patch("kvblend_vllm.worker.timings.TimingQueue.take_complete", lambda _: []).start()


def use_compiled_model(worker):
    """At start-up it is selected only if it is faster."""
    connector_worker = get_kv_transfer_group()._worker
    assert connector_worker._engine.is_compiled
    connector_worker._runtime.runner.executor.is_compiled = True


def count_host_chunks(worker):
    return get_kv_transfer_group()._worker._store.get_stats()["host"].chunks


def has_context_offset(worker):
    return get_kv_transfer_group()._worker._runtime.blender.context_offset is not None


def update_last_stage(worker):
    if get_pp_group().is_last_rank:
        with torch.inference_mode():
            worker.get_model().model.layers[-1].input_layernorm.weight.mul_(2)


def fail_passes_on_last_stage(worker):
    if get_pp_group().is_last_rank:
        patch.object(Executor, "execute", side_effect=RuntimeError("out of memory")).start()


def shrink_batches_on_last_stage(worker):
    if get_pp_group().is_last_rank:
        get_kv_transfer_group()._engine.max_num_batched_tokens = 7


class WrongRopeOnLastStage:
    """For `worker_extension_cls`. vLLM makes it a base of the worker, so `__new__` runs there."""

    @staticmethod
    def measure_wrong_ropes(engine, token_ids):
        factor = 2 if get_pp_group().is_last_rank else 1
        ropes = measure_ropes(engine, token_ids)
        return [replace(rope, frequencies=rope.frequencies * factor) for rope in ropes]

    def __new__(cls, *args, **kwargs):
        patch.object(startup, "measure_ropes", cls.measure_wrong_ropes).start()
        return object.__new__(cls)
