"""Each adapter in a complete blend, and the benchmark at a size that a CPU can run."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks import gpu
from kvblend.blend.offset_update import OffsetUpdate
from kvblend.blend.rotation import Rope
from kvblend_transformers import KVBlend
from tests.attention.reference import make_filled_pages, make_fused_queries, random_kv

CONFIG = replace(gpu.SMALL, lengths=(1152,), document_tokens=384)


@torch.inference_mode()
def test_recomputing_every_token_gives_the_kv_of_full_prefill(target, monkeypatch):
    target.skip_if_unusable(CONFIG.spec)
    monkeypatch.setattr(target.adapter, "why_unusable", lambda *_: None)
    if target.device.type == "cpu":  # start-up's measurements are slow in Triton's interpreter
        monkeypatch.setattr(target.adapter, "list_variants", lambda *_: [target.adapter])
        monkeypatch.setattr("kvblend.blend.startup.measure_context_offset", lambda *_: None)
    model = gpu.create_random_model(CONFIG, target.device, target.dtype)
    documents, (prompt,) = gpu.make_prompts(CONFIG)
    _, cache = model(prompt[None].to(target.device)).to_tuple()
    expected = cache.layers[-1].values[:, :, :-1]

    with KVBlend(model, gpu.CharacterTokenizer(), attention=target.name) as blend:
        for document in documents:
            blend.store(document.tolist())
        errors = []
        for ratio in (0, 0.15, 1):
            actual = blend.prefill(prompt, recompute_ratio=ratio).cache.layers[-1].values
            errors.append(float((actual - expected).float().norm() / expected.float().norm()))

    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < min(0.02, errors[0] / 4)


def test_no_method_synchronizes_with_the_device(target):
    if target.device.type != "cuda":
        pytest.skip("only a CUDA device can be synchronised")
    spec = CONFIG.spec
    target.skip_if_unusable(spec)
    kv = random_kv(spec, 1100, target.dtype).pin_memory()
    pages = make_filled_pages(kv, "heads-first", target.device)
    queries = make_fused_queries(spec, 3, target.dtype, target.device)
    rotation = torch.eye(spec.head_size, device=target.device)[None]
    rope = Rope(torch.arange(spec.head_size) ^ 1, torch.zeros(1, spec.head_size).double())
    offset = torch.ones(1, 2, spec.kv_heads, spec.head_size, device=target.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        target.adapter.place(pages, 0, kv, rotation)
        target.adapter.add_offset(OffsetUpdate(offset, pages, 5, np.ones(99, np.float32)), rope)
        attention = target.adapter(pages, np.array([5, 700, 1099]))
        attention.attend(0, spec, queries, out := torch.empty_like(queries))
        received = attention.received(0, spec, queries)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all() and received.isfinite().all()


def test_the_benchmark_reports_every_row(capsys):
    gpu.main(["--small"])
    rows = [
        line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| sdpa |" in line
    ]
    blend_rows, kernel_rows = rows[:4], rows[4:]
    assert [row[1:3] for row in blend_rows] == [
        [length, ratio] for length in ("256", "512") for ratio in ("5%", "15%")
    ]
    expected_steps = 3 * ["attend"] + ["received"]
    expected_steps += 2 * ["place lossless"] + 2 * ["place compact"]
    assert [row[1].split(",")[0] for row in kernel_rows] == expected_steps
    assert all(float(row[4]) > 0 for row in blend_rows) and all(
        float(row[2]) > 0 for row in kernel_rows
    )
