import pytest

from kvblend.warm.targets import slice_text


@pytest.mark.parametrize("unit", ["harbour wall ", "灯", " "])
def test_slices_cover_the_text_and_are_within_the_server_limit(unit):
    text = unit * 70_000
    parts = list(slice_text(text))
    assert "".join(parts) == text
    assert all(0 < 4 * len(part) <= 131_072 for part in parts)
    assert all(part.startswith(" ") == (" " in unit) for part in parts[1:])
