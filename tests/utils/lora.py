"""Random LoRA adapters in PEFT's format, and requests that use them."""

import json
from pathlib import Path

from tests.utils.engines import OfflineEngine

TARGET_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def save_lora(directory, model, seed, rank=4, lora_alpha=8, target_modules=TARGET_MODULES):
    """An adapter for the checkpoint in `model`, large enough to change its logprobs clearly."""
    import torch
    from safetensors import safe_open
    from safetensors.torch import save_file

    generator, tensors = torch.Generator().manual_seed(seed), {}
    with safe_open(Path(model, "model.safetensors"), "pt") as checkpoint:
        for name in sorted(checkpoint.keys()):
            module = name.removesuffix(".weight")
            if module.rpartition(".")[2] in target_modules:
                output_size, input_size = checkpoint.get_slice(name).get_shape()
                for part, shape in (("A", (rank, input_size)), ("B", (output_size, rank))):
                    weight = 0.1 * torch.randn(shape, generator=generator)
                    tensors[f"base_model.model.{module}.lora_{part}.weight"] = weight
    assert tensors, f"{model} has none of the modules {target_modules}"
    Path(directory).mkdir(parents=True, exist_ok=True)
    save_file(tensors, Path(directory, "adapter_model.safetensors"))
    config = {"r": rank, "lora_alpha": lora_alpha, "target_modules": list(target_modules)}
    Path(directory, "adapter_config.json").write_text(json.dumps(config))
    return str(directory)


class _LoRALLM:
    def __init__(self, llm, lora_request):
        self._llm, self._lora_request = llm, lora_request

    def __getattr__(self, name):
        return getattr(self._llm, name)

    def generate(self, *args, **kwargs):
        return self._llm.generate(*args, lora_request=self._lora_request, **kwargs)


def bind_lora(engine, lora_request):
    """`engine`, with a `LoRARequest` for all requests, or a list with one for each of a batch."""
    return OfflineEngine(_LoRALLM(engine.llm, lora_request))
