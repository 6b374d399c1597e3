"""vLLM's pipeline parallelism: its partition of the layers, and the tensors between its stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.sequence import IntermediateTensors

from kvblend.errors import UnsupportedError


def list_layer_partition(config: VllmConfig) -> list[tuple[int, int]]:
    """The start and end index of each stage's layers."""
    num_layers = config.model_config.get_total_num_hidden_layers()
    pp_size = config.parallel_config.pipeline_parallel_size
    return [get_pp_indices(num_layers, pp_rank, pp_size) for pp_rank in range(pp_size)]


def create_stage_group() -> ProcessGroup:
    """A new gloo group of the workers that have this one's TP rank. All workers must call it."""
    pp_group = get_pp_group()
    groups = {
        tuple(ranks): torch.distributed.new_group(ranks, backend="gloo")
        for ranks in pp_group.group_ranks
    }
    return cast(ProcessGroup, groups[tuple(pp_group.ranks)])


class Stage:
    """The inputs and outputs of one stage's model, each packed as [num_tokens, width]."""

    # Rows from the previous stage. Outside `use_inputs` they serve as an embedding table, so that
    # the stage can be run, and checked, without the others.
    sample_inputs: Tensor

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        pp_group = get_pp_group()
        self.pp_rank: int = pp_group.rank_in_group
        self.is_first: bool = pp_group.is_first_rank
        self.is_last: bool = pp_group.is_last_rank
        empty = model.make_empty_intermediate_tensors(1, dtype, torch.device("cpu"))
        self._templates: dict[str, Tensor] = empty.tensors
        for name, template in self._templates.items():
            if not template.is_floating_point() or template.shape[:1] != (1,):
                raise UnsupportedError(
                    f"kvblend cannot run this model with pipeline parallelism: its intermediate "
                    f"tensor `{name}` is not one floating-point row for each token"
                )
        self._widths = [template.numel() for template in self._templates.values()]
        self.width = sum(self._widths)
        self.dtype = reduce(torch.promote_types, (each.dtype for each in self._templates.values()))
        self._inputs: Tensor | None = None

    @contextmanager
    def use_inputs(self, inputs: Tensor | None) -> Iterator[None]:
        """Within it, the model's input is `inputs`. That is None on the first stage."""
        self._inputs = inputs
        try:
            yield
        finally:
            self._inputs = None

    def unpack_inputs(self, token_ids: Tensor) -> IntermediateTensors | None:
        """The model's `intermediate_tensors`. They are copies, which the model may overwrite."""
        if self.is_first:
            return None
        if (inputs := self._inputs) is None:
            inputs = self.sample_inputs[token_ids % len(self.sample_inputs)]
        parts = zip(self._templates.items(), inputs.split(self._widths, 1), strict=True)
        return IntermediateTensors(
            {
                name: part.unflatten(1, template.shape[1:]).to(
                    template.dtype, copy=True, memory_format=torch.contiguous_format
                )
                for (name, template), part in parts
            }
        )

    def pack_outputs(self, outputs: IntermediateTensors) -> Tensor:
        return torch.cat([outputs[name].flatten(1).to(self.dtype) for name in self._templates], 1)
