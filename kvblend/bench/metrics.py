"""Answer metrics and KL divergence."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from kvblend.bench.options import Metric
from kvblend.clients.offline import Distribution

# Thai, kana and Han have no spaces, so each character counts as a word.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(f"[{_UNSPACED_SCRIPTS}]|[^\\s{_UNSPACED_SCRIPTS}]+")
_ARTICLES = {"a", "an", "the"}
_MIN_PROBABILITY_MASS = 1e-6  # the resolution of a sum of float32 probabilities


def score(metric: Metric, answer: str, references: Sequence[str]) -> float:
    """A score from 0 to 1. `exact` needs every reference; the others use the best match."""
    if metric == "exact":
        patterns = (rf"(?<!\w){re.escape(reference)}(?!\w)" for reference in references)
        return float(all(re.search(pattern, answer) for pattern in patterns))
    compute_score = _compute_f1 if metric == "f1" else _compute_rouge_l
    words = _split_words(answer)
    return max(compute_score(words, _split_words(reference)) for reference in references)


def _split_words(text: str) -> list[str]:
    characters = (char for char in text.casefold() if unicodedata.category(char)[0] not in "PS")
    return _WORD_PATTERN.findall("".join(characters))


def _compute_f1(answer: list[str], reference: list[str]) -> float:
    answer_counts, reference_counts = (
        Counter(word for word in words if word not in _ARTICLES) for words in (answer, reference)
    )
    num_common = (answer_counts & reference_counts).total()
    return _compute_f_measure(num_common, answer_counts.total() + reference_counts.total())


def _compute_rouge_l(answer: list[str], reference: list[str]) -> float:
    # The length of the longest common subsequence with each prefix of `reference`.
    lcs_lengths = [0] * (len(reference) + 1)
    for word in answer:
        previous_lengths = lcs_lengths.copy()
        for index, reference_word in enumerate(reference):
            extended = previous_lengths[index] + (word == reference_word)
            lcs_lengths[index + 1] = max(extended, previous_lengths[index + 1], lcs_lengths[index])
    return _compute_f_measure(lcs_lengths[-1], len(answer) + len(reference))


def _compute_f_measure(num_common: int, num_total: int) -> float:
    return 2 * num_common / num_total if num_total else 1.0


def compute_truncated_kl(stock: Distribution, other: Distribution) -> float:
    """KL(stock || other) in nats. Tokens missing from either distribution count as one outcome.

    Merging outcomes never increases a divergence, so this is a lower bound of the true one.
    """
    common_token_ids = list(stock.keys() & other.keys())
    log_p, log_q = (
        np.array([logprobs[token_id] for token_id in common_token_ids])
        for logprobs in (stock, other)
    )
    p, q = np.exp(log_p), np.exp(log_q)
    tail_p, tail_q = (max(1 - probs.sum(), _MIN_PROBABILITY_MASS) for probs in (p, q))
    common_sum = p[p > 0] @ (log_p[p > 0] - log_q[p > 0])
    return max(0.0, float(common_sum + tail_p * np.log(tail_p / tail_q)))
