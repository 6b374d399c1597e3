import random

import pytest

from kvblend.explain.detokenize import MARKER, SegmentDecoder
from tests.utils.texts import PASSAGES
from tests.utils.vocabularies import FAMILIES, load_tokenizer

WORDS = [*PASSAGES[0].split()[:20], "灯塔", "ประภาคาร", "маяк", "🐝", "naïve", "<b>", MARKER, "x"]


def decode_segments(tokenizer, token_ids, max_num_tokens=300):
    def decode(batch):
        assert len(batch) <= max_num_tokens
        return tokenizer.decode(batch)

    marker_token_ids = tokenizer.encode(MARKER, add_special_tokens=False)
    return SegmentDecoder(decode, marker_token_ids, max_num_tokens).decode_segments(token_ids)


@pytest.mark.parametrize("family", FAMILIES)
def test_segments_concatenate_to_the_prompt(family):
    tokenizer = load_tokenizer(family)
    for seed in range(10):
        text = " ".join(random.Random(seed).choices(WORDS, k=40))
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        token_counts, texts = zip(*decode_segments(tokenizer, token_ids), strict=True)
        assert sum(token_counts) == len(token_ids)
        assert "".join(texts).removeprefix(" ") == text


def test_a_character_of_several_tokens_is_one_segment():
    tokenizer = load_tokenizer("byte-fallback")
    segments = decode_segments(tokenizer, tokenizer.encode("灯🐝é", add_special_tokens=False))
    assert segments == [(1, " "), (3, "灯"), (4, "🐝"), (2, "é")]


def test_an_incomplete_character_is_kept():
    tokenizer = load_tokenizer("byte-fallback")
    token_ids = tokenizer.encode("🐝", add_special_tokens=False)[:-1]
    assert decode_segments(tokenizer, token_ids) == [(1, " "), (3, "\ufffd" * 3)]
