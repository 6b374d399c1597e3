"""A bounded cache of values that are computed from a text's token ids."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from kvblend.chunk import TokenIds

_MAX_CACHE_BYTES = 2**25
_ENTRY_OVERHEAD_BYTES = 192  # the key, the header of the value and the `OrderedDict` node


def compute_cache_key(tenant: str, text: TokenIds) -> int:
    # Privacy: the key includes `tenant`, so timing reveals nothing about another tenant's text.
    return hash((tenant, text.tobytes()))


class FeatureCache:
    """Memoises `compute_features`, which returns one value per text. Eviction is FIFO."""

    def __init__(self, compute_features: Callable[[Sequence[TokenIds]], list[bytes]]) -> None:
        self._compute_features = compute_features
        self._features: OrderedDict[int, bytes] = OrderedDict()
        self._num_bytes = 0

    def get_features(self, keys: Sequence[int], texts: Sequence[TokenIds]) -> list[bytes]:
        """The value for each of `texts`. `keys` are their results of `compute_cache_key`."""
        features = self._features
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in features}
        if missing:
            values = self._compute_features(list(missing.values()))
            features.update(zip(missing, values, strict=True))
            self._num_bytes += sum(map(len, values)) + _ENTRY_OVERHEAD_BYTES * len(values)
        values = [features[key] for key in keys]
        while self._num_bytes > _MAX_CACHE_BYTES:
            self._num_bytes -= len(features.popitem(last=False)[1]) + _ENTRY_OVERHEAD_BYTES
        return values
