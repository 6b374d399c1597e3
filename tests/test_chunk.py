import numpy as np
import pytest

from kvblend.chunk import as_token_ids


@pytest.mark.parametrize(
    "values", [[], [0, 7, 2**31 - 1], [3, -1], [np.int64(4)], (1, 2), range(3)]
)
def test_token_ids_are_converted_unchanged(values):
    token_ids = as_token_ids(values)
    assert token_ids.dtype == "<i4"
    assert token_ids.flags.writeable
    assert token_ids.tolist() == list(values)


@pytest.mark.parametrize("token", [2**31, 2**32, -(2**31) - 1])
def test_a_token_id_outside_int32_is_rejected(token):
    with pytest.raises(OverflowError):
        as_token_ids([1, token])
