import numpy as np
import pytest

from kvblend.bench.intervals import bootstrap_mean_interval
from kvblend.bench.metrics import compute_truncated_kl, score


@pytest.mark.parametrize(
    ("metric", "answer", "references", "expected"),
    [
        ("f1", "The Silver Heron.", ["a boat", "silver heron"], 1),
        ("f1", "red sandstone blocks", ["sandstone"], 0.5),
        ("f1", "", ["sandstone"], 0),
        ("f1", "在北京。", ["北京"], 0.8),
        ("rouge-l", "the ferry left the quay", ["the quay left the ferry"], 0.6),
        ("rouge-l", "go go go", ["go"], 0.5),
        ("exact", "They are 12345 and 67890.", ["67890", "12345"], 1),
        ("exact", "12345", ["12345", "67890"], 0),
        ("exact", "123456", ["12345"], 0),
    ],
)
def test_scores(metric, answer, references, expected):
    assert score(metric, answer, references) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_truncated_kl_is_a_close_lower_bound(seed):
    random = np.random.default_rng(seed)
    logits = 4 * random.standard_normal(5000)
    log_p, log_q = (
        values - np.logaddexp.reduce(values)
        for values in (logits, logits + random.standard_normal(5000))
    )
    exact_kl = np.exp(log_p) @ (log_p - log_q)

    def get_top_k(logprobs, k):
        return {token_id: logprobs[token_id] for token_id in np.argsort(-logprobs)[:k]}

    full_kl = compute_truncated_kl(get_top_k(log_p, 5000), get_top_k(log_q, 5000))
    assert full_kl == pytest.approx(exact_kl)
    top_p, top_q = get_top_k(log_p, 512), get_top_k(log_q, 512)
    assert 0.9 * exact_kl <= compute_truncated_kl(top_p, top_q) <= exact_kl
    assert compute_truncated_kl(top_p, top_p) == 0


def test_the_interval_matches_the_normal_one_on_a_large_sample():
    values = np.random.default_rng(0).normal(1, 2, 400)
    margin = 1.96 * values.std() / 20
    expected = (values.mean() - margin, values.mean() + margin)
    assert bootstrap_mean_interval(list(values)) == pytest.approx(expected, abs=0.02)
    assert bootstrap_mean_interval([1.0]) is None


def test_the_interval_is_as_wide_as_students_on_a_small_sample():
    values = np.random.default_rng(0).normal(size=10)
    low, high = bootstrap_mean_interval(list(values))
    margin = 2.262 * values.std(ddof=1) / np.sqrt(10)
    assert high - low == pytest.approx(2 * margin, rel=0.06)
