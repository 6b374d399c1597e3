"""Messages between the stages, through host memory. Sends do not block, and arrive in order."""

import pickle
from collections import deque
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kvblend.errors import KVBlendError


class _Tag(IntEnum):
    OBJECT = 1
    HIDDEN_STATES = 2


class StageChannel:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.pp_rank, self.pp_size = group.rank(), group.size()
        self.step_index = 0
        self._sends: deque[tuple[int, dist.Work, Tensor]] = deque()  # with their step index

    def exchange(self, value: Any) -> list[Any]:
        """A blocking all-gather, for use outside vLLM's steps."""
        values = [None] * self.pp_size
        dist.all_gather_object(values, value, self._group)
        return values

    def send_to_all(self, value: Any) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for pp_rank in range(self.pp_size):
            if pp_rank != self.pp_rank:
                self._send(torch.tensor([len(data)]), pp_rank, _Tag.OBJECT)
                self._send(data, pp_rank, _Tag.OBJECT)

    def receive_from(self, pp_rank: int) -> Any:
        """The oldest unread value of that stage's `send_to_all`. It blocks."""
        data = torch.empty(self._receive_header(pp_rank, _Tag.OBJECT), dtype=torch.uint8)
        self._group.recv([data], pp_rank, _Tag.OBJECT).wait()
        return pickle.loads(data.numpy().data)

    def send_hidden_states(self, hidden_states: Tensor, checksum: int) -> None:
        """Send to the next stage. It waits until the device has computed `hidden_states`."""
        for tensor in (torch.tensor([checksum]), hidden_states.cpu()):
            self._send(tensor, self.pp_rank + 1, _Tag.HIDDEN_STATES)

    def receive_hidden_states(self, out: Tensor, checksum: int) -> None:
        """Receive from the previous stage, which must have given the same `checksum`. It blocks."""
        if self._receive_header(self.pp_rank - 1, _Tag.HIDDEN_STATES) != checksum:
            raise KVBlendError(
                f"pipeline stages {self.pp_rank - 1} and {self.pp_rank} have formed different "
                f"batches in step {self.step_index}"
            )
        self._group.recv([out], self.pp_rank - 1, _Tag.HIDDEN_STATES).wait()

    def release_sends(self, last_step_index: int) -> None:
        """Free the buffers of the sends up to that step. It blocks until they are received."""
        while self._sends and self._sends[0][0] <= last_step_index:
            self._sends[0][1].wait()
            self._sends.popleft()

    def _send(self, tensor: Tensor, pp_rank: int, tag: _Tag) -> None:
        self._sends.append((self.step_index, self._group.send([tensor], pp_rank, tag), tensor))

    def _receive_header(self, pp_rank: int, tag: _Tag) -> int:
        header = torch.zeros(1, dtype=torch.int64)
        self._group.recv([header], pp_rank, tag).wait()
        return int(header)
