"""Running a conversation so that no earlier request affects it."""

from collections.abc import Sequence

from kvblend.clients.offline import Completion, CompletionRequest, Driver
from kvblend.config import Options
from kvblend.usage import SkipReason

NUM_RESUME_REQUESTS = 8


def complete_in_isolation(driver: Driver, turns: Sequence[CompletionRequest]) -> list[Completion]:
    """Run `turns` in order, with nothing in the prefix cache but the earlier ones."""

    def complete_first_turn() -> Completion:
        driver.reset_prefix_cache()
        return driver.complete(turns[:1])[0]

    first = complete_first_turn()
    if first.usage.reason == SkipReason.REPEATED_PREFIX:
        resume_blending(driver, turns[-1], NUM_RESUME_REQUESTS)
        first = complete_first_turn()
    return [first, *(driver.complete([turn])[0] for turn in turns[1:])]


def resume_blending(driver: Driver, request: CompletionRequest, max_num_requests: int) -> None:
    """Make the engine blend again, if earlier requests have made it stop.

    An engine stops once its blends have cost more tokens than they saved, even if they were
    another method's. It resumes after enough requests that a blend would have made cheaper.
    """
    fast_options = Options(quality="fast", preamble=request.options.preamble)
    fast_request = CompletionRequest(request.prompt_token_ids, fast_options)
    for _ in range(max_num_requests):
        driver.reset_prefix_cache()
        if driver.complete([fast_request])[0].usage.reason != SkipReason.REPEATED_PREFIX:
            return
