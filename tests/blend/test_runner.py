from dataclasses import replace

import numpy as np
import pytest
import torch

from kvblend.blend.forward import ForwardRequest
from kvblend.blend.pages import Pages
from kvblend.blend.rope import measure_ropes
from kvblend.blend.runner import ForwardRunner, ForwardTask
from kvblend.blend.self_check import check_adapter, check_recompute
from kvblend.chunk import as_token_ids
from kvblend.errors import UnsupportedError
from kvblend_attention.sdpa import SdpaAdapter
from kvblend_transformers.engine import TransformersEngine
from tests.attention.toy_engine import wrap_pages
from tests.utils.models import make_tiny_model, random_token_ids

TOKEN_IDS = as_token_ids(random_token_ids(120, 0))
SCATTERED_POSITIONS = np.sort(np.random.default_rng(0).choice(120, 40, replace=False))


@pytest.fixture(scope="module")
def runner():
    return ForwardRunner(TransformersEngine(make_tiny_model("llama", {}, layers=3)), [SdpaAdapter])


def make_random_kv(runner):
    return runner.engine.allocate_kv(120)["kv"].normal_(generator=torch.Generator().manual_seed(0))


def recompute(kv, token_ids=TOKEN_IDS):
    yield ForwardRequest(
        wrap_pages(Pages.from_contiguous(kv)), token_ids[SCATTERED_POSITIONS], SCATTERED_POSITIONS
    )


def test_later_tokens_leave_earlier_kv_unchanged(runner):
    original_kv, changed_kv = make_random_kv(runner), make_random_kv(runner)
    changed_kv[:, :, :, 60:] += 5
    runner.run_to_completion(recompute(original_kv))
    runner.run_to_completion(
        recompute(
            changed_kv, np.concatenate([TOKEN_IDS[:60], as_token_ids(random_token_ids(60, 1))])
        )
    )
    torch.testing.assert_close(changed_kv[:, :, :, :60], original_kv[:, :, :, :60])
    assert not torch.equal(original_kv, make_random_kv(runner))


@pytest.mark.parametrize("token_budget", [1, 7, 55])
def test_slicing_and_batching_do_not_change_the_kv(runner, token_budget):
    expected_kv, *batched_kvs = (make_random_kv(runner) for _ in range(3))
    runner.run_to_completion(recompute(expected_kv))
    tasks, step_sizes = [ForwardTask(recompute(kv)) for kv in batched_kvs], []
    while not all(task.is_done for task in tasks):
        step_sizes.append(runner.step(tasks, token_budget))
    assert set(step_sizes[:-1]) == {token_budget}
    for kv in batched_kvs:
        torch.testing.assert_close(kv, expected_kv, atol=1e-4, rtol=1e-4)


def test_a_failing_task_does_not_affect_other_tasks(runner):
    def recompute_and_raise():
        yield from recompute(make_random_kv(runner))
        raise RuntimeError("no memory")

    tasks = [ForwardTask(recompute_and_raise()), ForwardTask(recompute(make_random_kv(runner)))]
    runner.step(tasks, 100)
    assert [(task.is_done, bool(task.error)) for task in tasks] == [(True, True), (True, False)]


def test_an_adapter_with_a_wrong_causal_mask_fails_the_self_check(runner):
    class BottomRightCausal(SdpaAdapter):
        def __init__(self, pages, positions):
            end = positions[-1] + 1
            super().__init__(pages, np.arange(end - len(positions), end))

    engine, cache = runner.engine, runner.engine.allocate_cache(120)
    arguments = (engine.layout.groups[0], measure_ropes(engine, [300])[0], cache.groups[0])
    check_adapter(engine, SdpaAdapter, *arguments)
    check_recompute(runner, cache, TOKEN_IDS)
    with pytest.raises(UnsupportedError, match="differs from a dense pass"):
        check_adapter(engine, BottomRightCausal, *arguments)
    with pytest.raises(UnsupportedError, match="differs from a dense pass"):
        check_recompute(ForwardRunner(engine, [BottomRightCausal]), cache, TOKEN_IDS)


@pytest.mark.parametrize(
    ("name", "value"), [("attention_chunk_size", 8192), ("sinks", torch.full([4], 3.0))]
)
def test_an_adapter_that_ignores_a_field_of_the_spec_fails_the_self_check(runner, name, value):
    class IgnoringAdapter(SdpaAdapter):
        def attend(self, layer, spec, queries, out):
            super().attend(layer, replace(spec, **{name: None}), queries, out)

    engine, (group,) = runner.engine, runner.engine.layout.groups
    group = replace(group, specs=tuple(replace(spec, **{name: value}) for spec in group.specs))
    arguments = (group, measure_ropes(engine, [300])[0], engine.allocate_cache(120).groups[0])
    check_adapter(engine, SdpaAdapter, *arguments)
    with pytest.raises(UnsupportedError, match="differs from a dense pass"):
        check_adapter(engine, IgnoringAdapter, *arguments)
