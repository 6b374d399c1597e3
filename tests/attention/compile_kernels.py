"""Compile each Triton launch of the adapter for a fake GPU, and print one JSON line for each.

usage: python -m tests.attention.compile_kernels CAPABILITY DTYPE:HEAD_SIZE[:VARIANT[:KERNEL]]...
It needs a separate process, because Triton's interpreter patches `triton.language`.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from kvblend.blend.attention import AttentionSpec
from kvblend.blend.copy import ChunkCopy
from kvblend.blend.forward import ForwardRequest
from kvblend.blend.offset_update import OffsetUpdate, supports_offsets
from kvblend.blend.pages import Pages, Quantization
from kvblend.blend.rotation import Rope
from kvblend.codecs import KEY_BITS
from kvblend.packing import pack_kv
from kvblend_attention.triton import TritonAdapter
from tests.attention.fakes import patch_cuda_device
from tests.attention.reference import make_empty_pages, make_fused_queries, random_kv

VARIANTS = {
    "plain": {},
    "fp8": {},
    "windowed": {
        "window": 4096,
        "soft_cap": 50.0,
        "attention_chunk_size": 8192,
        "sinks": torch.zeros(32, dtype=torch.bfloat16),
    },
    "latent": {"heads": 128, "kv_heads": 1, "is_latent": True},
}

original_run = JITFunction.run
state = SimpleNamespace(is_first_tiles=True, kernel_name=None)


def compile_only(function, *args, grid, warmup, **kwargs):
    if state.kernel_name not in (None, function.fn.__name__):
        return
    kernel = original_run(function, *args, grid=grid, warmup=True, **kwargs)
    kernel_info = {
        "name": kernel.name,
        "hash": kernel.hash,
        "binary_bytes": len(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        "is_first_tiles": state.is_first_tiles,
        "tensor_cores": "mma" in kernel.asm["ptx"],
    }
    print(json.dumps(kernel_info))


def launch_kernels(dtype, head_size, variant="plain", kernel_name=None):
    state.kernel_name = kernel_name
    spec = replace(AttentionSpec(32, 8, int(head_size), 0.09), **VARIANTS[variant])
    dtype = getattr(torch, dtype)
    dimensions = torch.arange(spec.head_size)
    rope = Rope(dimensions ^ 1, (dimensions >= spec.head_size - 64).double().repeat(2, 1))
    batch = TritonAdapter.create_batch([spec] * 2, 2048, 4096)
    # Later iterations differ in every length, and must not cause a recompilation.
    for seq_len, start, num_queries in [(2048, 0, 16), (3001, 1, 1), (9, 3, 5), (2000, 16, 1111)]:
        kv = random_kv(spec, seq_len, dtype, num_layers=2)
        pages = make_empty_pages(kv, "buffer" if variant == "windowed" else "heads-first", "cpu")
        if variant == "fp8":
            keys, values = (
                [tensor.to(torch.float8_e4m3fn) for tensor in layer_tensors]
                for layer_tensors in (pages.keys, pages.values)
            )
            pages = Pages(keys, values, pages.block_table, Quantization(dtype, torch.ones(2, 2, 8)))
        layer = seq_len % 2
        sources = [
            kv[layer:],
            pages,
            *(pack_kv(kv[layer:, :, :, :50], codec) for codec in KEY_BITS),
        ]
        copies = [ChunkCopy(source, 1, pages, start, 5, start) for source in sources]
        TritonAdapter.copy_chunks(copies, rope, range(layer, 2))
        if supports_offsets(pages):
            offset, weights = kv[:, :, :, 0].float().contiguous(), np.ones(num_queries, np.float32)
            TritonAdapter.add_offset(OffsetUpdate(offset, pages, start, weights), rope)
        positions = np.arange(seq_len - num_queries, seq_len)
        batch.prepare([ForwardRequest(pages, positions, positions)])
        queries = make_fused_queries(spec, num_queries, dtype, "cpu")
        tensors = (queries, *2 * [queries[:, : spec.kv_heads]], torch.empty_like(queries))
        batch.forward(layer, tensors, is_scored=True, needs_output=not layer)
    state.is_first_tiles = False
    if variant in ("plain", "latent"):
        for adapter in TritonAdapter.list_variants([spec], dtype, pages.device)[1:]:
            adapter(pages, positions).attend(0, spec, queries, torch.empty_like(queries))
    state.is_first_tiles = True


if __name__ == "__main__":
    capability = int(sys.argv[1])
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    patch_cuda_device(pytest.MonkeyPatch(), divmod(capability, 10))
    JITFunction.run = compile_only
    for layer in sys.argv[2:]:
        launch_kernels(*layer.split(":"))
