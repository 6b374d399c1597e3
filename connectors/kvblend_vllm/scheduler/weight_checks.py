"""Whether the workers have compared their weights since vLLM last reset the connector.

The weights are replaced after the reset, if at all, so the check waits for the next request.
"""


class WeightChecks:
    def __init__(self) -> None:
        # A check's id is the number of resets before it, so an outdated result verifies nothing.
        self._num_resets = self._requested_id = self._sent_id = self._verified_id = 0

    @property
    def is_verified(self) -> bool:
        return self._verified_id == self._num_resets

    def invalidate(self) -> None:
        self._num_resets += 1

    def request_check(self) -> None:
        self._requested_id = self._num_resets

    def take_requested_id(self) -> int | None:
        """The id of a check that has not been sent to the workers yet."""
        if self._sent_id == self._requested_id:
            return None
        self._sent_id = self._requested_id
        return self._sent_id

    def finish_check(self, check_id: int) -> None:
        self._verified_id = check_id
