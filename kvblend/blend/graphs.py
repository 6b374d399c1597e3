"""The capture of forward passes as CUDA graphs, and the capture sizes."""

from collections.abc import Callable

import torch
from torch import Tensor

MAX_CAPTURE_SIZE = 4096  # beyond it, the host overhead of a forward pass is negligible
HIDDEN_STATE_CAPTURE_SIZE = 16  # only an audit reads hidden states, of this many tokens

type Replay = Callable[[], Tensor | None]
type Capture = Callable[[Replay], Replay]


def get_capture_sizes(max_num_tokens: int) -> list[int]:
    """Ascending. Padding adds under 32 tokens up to 512, and at most an eighth from there on."""
    limit = min(max_num_tokens, MAX_CAPTURE_SIZE)
    sizes, size = [], 32
    while size < limit:
        sizes.append(size)
        size += max(32, 1 << size.bit_length() - 4)
    return [*sizes, limit]


class CudaGraphCapture:
    """A `Capture` on the current stream. Its graphs share their memory, and run one at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def warm_up(self) -> None:
        """A graph's first launch also uploads it. Call it outside `Engine.capture_graphs`."""
        for graph in self._graphs:
            graph.replay()

    def __call__(self, forward: Replay) -> Replay:
        forward()  # kernels compile, and libraries allocate their workspaces, outside the graph
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # The store's threads may call CUDA during the capture.
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            output = forward()
        self._graphs.append(graph)

        def replay() -> Tensor | None:
            graph.replay()
            return output

        return replay
