"""Fakes that run the GPU adapters on a CPU. They do not test a GPU.

The Triton kernels run in Triton's interpreter. A library call is bound to the signature of the
released package, and then evaluated by a reference implementation of its documented behaviour.
"""

import ast
import importlib
import inspect
import sys
from contextlib import contextmanager
from functools import cache, partial, wraps
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

LIBRARIES_DIRECTORY = Path(__file__).parents[2] / "build" / "attention-libraries"
_TORCH_DTYPES = {
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
}


def patch_cuda_device(monkeypatch, capability=(9, 0), num_sms=8):
    properties = SimpleNamespace(multi_processor_count=num_sms)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)


def interpret_triton(monkeypatch):
    """Like TRITON_INTERPRET, but for one test. That variable is read only at import."""
    pytest.importorskip("triton")
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    monkeypatch.setattr(interpreter, "_convert_float", _convert_float)
    get_interpreted = partial(_create_cached, InterpretedFunction)
    monkeypatch.setattr(
        JITFunction,
        "run",
        lambda jit, *args, **kwargs: get_interpreted(jit.fn).run(*args, **kwargs),
    )
    monkeypatch.setattr(
        JITFunction,
        "__call__",
        lambda jit, *args, **kwargs: get_interpreted(jit.fn)(*args, **kwargs),
    )


def _convert_float(array, source_dtype, target_dtype, rounding_mode):
    """The interpreter's own conversion halves an fp8 number whose mantissa rounds up to 2."""
    source, target = (_TORCH_DTYPES[dtype.name] for dtype in (source_dtype, target_dtype))
    values = torch.frombuffer(bytearray(array.tobytes()), dtype=source).float().to(target)
    return values.view(torch.uint8).numpy().view(f"u{target.itemsize}").reshape(array.shape)


@cache
def _create_cached(factory, argument):
    return factory(argument)


def compute_varlen_attention(
    q,
    k,
    v,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    seqused_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale,
    softcap,
    causal,
    window_size,
    block_table,
):
    """FlashAttention's variable-length forward pass. It asserts the library's preconditions."""
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert all(
        tensor.stride(-1) == 1 and not any(stride % 8 for stride in tensor.stride()[:-1])
        for tensor in (q, k, v)
    )
    for int_tensor in (cu_seqlens_q, cu_seqlens_k, seqused_k, block_table):
        assert int_tensor is None or (
            int_tensor.dtype == torch.int32 and int_tensor.is_contiguous()
        )
    assert cu_seqlens_q[0] == 0 and cu_seqlens_q[-1] == len(q)
    key_lens = (cu_seqlens_k.diff() if seqused_k is None else seqused_k).tolist()
    assert len(key_lens) == len(cu_seqlens_q) - 1
    assert max(key_lens) <= max_seqlen_k and min(key_lens) > 0
    assert cu_seqlens_q.diff().min() > 0 and cu_seqlens_q.diff().max() <= max_seqlen_q
    if block_table is not None:
        assert len(block_table) == len(key_lens) and k.shape[1] % 256 == 0
        assert block_table.min() >= 0 and block_table.max() < len(k)
        assert max_seqlen_k <= block_table.shape[1] * k.shape[1]
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for seq_index, (query_start, query_end) in enumerate(pairwise(cu_seqlens_q.tolist())):
        key_len = key_lens[seq_index]
        keys, values = (
            (
                tensor[cu_seqlens_k[seq_index] :]
                if block_table is None
                else tensor[block_table[seq_index]].flatten(0, 1)
            )
            for tensor in (k, v)
        )
        keys, values = (
            tensor[:key_len]
            .float()
            .repeat_interleave(q.shape[1] // tensor.shape[1], 1)
            .transpose(0, 1)
            for tensor in (keys, values)
        )
        logits = q[query_start:query_end].float().transpose(0, 1) @ keys.mT * softmax_scale
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        key_offsets = (
            torch.arange(key_len)
            - torch.arange(key_len - (query_end - query_start), key_len)[:, None]
        )
        left, right = window_size[0], 0 if causal else window_size[1]
        is_masked = ((key_offsets > right) & (right >= 0)) | ((-key_offsets > left) & (left >= 0))
        logits.masked_fill_(is_masked, -torch.inf)
        out[query_start:query_end] = (logits.softmax(-1) @ values).transpose(0, 1)
        lse[:, query_start:query_end] = logits.logsumexp(-1)
    return out, lse


def _bind_signature(released_function, evaluate):
    @wraps(released_function)
    def call(*args, **kwargs):
        arguments = inspect.signature(released_function).bind(*args, **kwargs)
        arguments.apply_defaults()
        return evaluate(SimpleNamespace(**arguments.arguments))

    return call


def _evaluate_flash_attn_varlen(call_args):
    assert call_args.dropout_p == 0
    return compute_varlen_attention(
        *(call_args.q, call_args.k, call_args.v),
        cu_seqlens_q=call_args.cu_seqlens_q,
        cu_seqlens_k=call_args.cu_seqlens_k,
        seqused_k=getattr(call_args, "seqused_k", None),
        max_seqlen_q=call_args.max_seqlen_q,
        max_seqlen_k=call_args.max_seqlen_k,
        softmax_scale=call_args.softmax_scale,
        softcap=call_args.softcap,
        causal=call_args.causal,
        window_size=call_args.window_size,
        block_table=call_args.block_table,
    )


def _install_fake_module(monkeypatch, name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, name, module)


@contextmanager
def _add_libraries_to_path():
    if not LIBRARIES_DIRECTORY.exists():
        pytest.skip("run `make attention-libraries`")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(LIBRARIES_DIRECTORY)
        _install_fake_module(monkeypatch, "flash_attn_2_cuda")
        yield


@cache
def _import_released_modules():
    """Imported once, because they register operators. Other tests must not find them loaded."""
    with _add_libraries_to_path():
        importlib.import_module("flash_attn")
        importlib.import_module("xformers.ops.fmha")
    names = [name for name in sys.modules if name.split(".")[0] in ("flash_attn", "xformers")]
    return {name: sys.modules.pop(name) for name in names}


def bind_vllm(monkeypatch):
    """Loads vLLM's files individually, because its package requires the CUDA kernels to import."""
    if (package := find_spec("vllm")) is None:
        pytest.skip("vLLM is not installed")
    root = Path(package.origin).parent
    path = root / "vllm_flash_attn" / "flash_attn_interface.py"
    spec = spec_from_file_location("vllm_flash_attn_interface", path)
    spec.loader.exec_module(interface := module_from_spec(spec))
    tree = ast.parse((root / "v1/attention/backends/fa_utils.py").read_text())
    version_function = next(
        node for node in tree.body if getattr(node, "name", "") == "get_flash_attn_version"
    )

    def get_version(**kwargs):
        assert set(kwargs) <= {argument.arg for argument in version_function.args.args}
        return 3

    def evaluate(call_args):
        assert (call_args.cu_seqlens_k is None) != (call_args.seqused_k is None)
        assert call_args.block_table is None or call_args.seqused_k is not None
        assert call_args.fa_version == 3
        out, lse = _evaluate_flash_attn_varlen(call_args)
        return (out, lse) if call_args.return_softmax_lse else out

    varlen = _bind_signature(interface.flash_attn_varlen_func, evaluate)
    _install_fake_module(monkeypatch, "vllm.vllm_flash_attn", flash_attn_varlen_func=varlen)
    _install_fake_module(
        monkeypatch, "vllm.v1.attention.backends.fa_utils", get_flash_attn_version=get_version
    )


def bind_pypi(monkeypatch):
    def evaluate(call_args):
        out, lse = _evaluate_flash_attn_varlen(call_args)
        return (out, lse, None) if call_args.return_attn_probs else out

    varlen = _bind_signature(
        _import_released_modules()["flash_attn"].flash_attn_varlen_func, evaluate
    )
    _install_fake_module(monkeypatch, "flash_attn", flash_attn_varlen_func=varlen)


def bind_torch(monkeypatch):
    """Replaces only the operator. PyTorch's Python code runs unchanged."""
    varlen = pytest.importorskip("torch.nn.attention.varlen")

    def evaluate(call_args):
        assert call_args.block_table is None or call_args.seqused_k is not None
        out, lse = compute_varlen_attention(
            *(call_args.query, call_args.key, call_args.value),
            cu_seqlens_q=call_args.cu_seq_q,
            cu_seqlens_k=call_args.cu_seq_k,
            seqused_k=call_args.seqused_k,
            max_seqlen_q=call_args.max_q,
            max_seqlen_k=call_args.max_k,
            softmax_scale=call_args.scale,
            softcap=0,
            causal=call_args.is_causal,
            window_size=call_args.window_size,
            block_table=call_args.block_table,
        )
        return out, lse, None

    monkeypatch.setattr(
        torch.ops.torch_attn,
        "_varlen_attn",
        _bind_signature(varlen._varlen_attn._init_fn, evaluate),
    )


def bind_xformers(monkeypatch):
    """Replaces only the operator. xformers' checks and bias classes run unchanged."""
    for name, module in _import_released_modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    fmha = sys.modules["xformers.ops.fmha"]

    def operator(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        seqused_k,
        max_seqlen_q,
        max_seqlen_k,
        dropout_p,
        softmax_scale,
        causal,
        **kwargs,
    ):
        out, lse = compute_varlen_attention(
            *(q, k, v),
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            seqused_k=seqused_k,
            max_seqlen_q=max_seqlen_q,
            max_seqlen_k=max_seqlen_k,
            softmax_scale=softmax_scale,
            softcap=0,
            causal=causal,
            window_size=(kwargs["window_left"], kwargs["window_right"]),
            block_table=kwargs["block_tables"],
        )
        return out, lse, None

    monkeypatch.setattr(fmha.flash.FwOp, "OPERATOR", staticmethod(operator))
    monkeypatch.setattr(fmha.flash.FwOp, "SUPPORTED_DEVICES", {"cpu"})
    monkeypatch.setattr(fmha.dispatch, "_dispatch_fw_priority_list", lambda *_: [fmha.flash.FwOp])
