"""The selectors by name. `base.py` defines their interface.

To add one, write its function, and register it in `SELECTORS` and `config.SelectorName`.
"""

from kvblend.blend.selectors import cacheblend, heads, question
from kvblend.blend.selectors.base import Selector
from kvblend.config import SelectorName

# `none` has no entry: its budget is 0, so no token is scored.
SELECTORS: dict[SelectorName, Selector] = {
    "question": question.score_tokens,
    "cacheblend": cacheblend.score_tokens,
    "cacheblend-gradual": cacheblend.score_tokens_gradually,
    "heads": heads.score_tokens,
}
