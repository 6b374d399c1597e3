from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.matching.index import Hit
from kvblend.planning.plan import make_plan
from kvblend.planning.planner import Candidates, Decision
from kvblend.planning.savings import SavingsLedger
from kvblend.usage import SkipReason

BLOCK_SIZE, NUM_TOKENS, NUM_SAVED = 10, 1000, 700
HIT = Hit(ChunkInfo("model", "tenant", "document", b""), 10, NUM_TOKENS - 10)


def send_first_question(ledger, name, num_reused_tokens=None):
    """Returns whether it was blended."""
    is_blended, plan = ledger.is_saving_tokens, make_plan(as_token_ids(range(NUM_TOKENS)), [HIT])
    reason = None if is_blended else SkipReason.REPEATED_PREFIX
    decision = Decision(plan, reason, Candidates(), num_saved_tokens=NUM_SAVED)
    ledger.record_decision(decision, make_hashes(name), 0)
    if is_blended and num_reused_tokens:
        ledger.record_result(decision, num_reused_tokens)
    return is_blended


def send_second_question(ledger, name, was_blended):
    plan = make_plan(as_token_ids(range(NUM_TOKENS)), [], 0 if was_blended else NUM_TOKENS)
    decision = Decision(plan, SkipReason.PREFIX_CACHED, Candidates())
    ledger.record_decision(decision, make_hashes(name), NUM_TOKENS if was_blended else 0)


def make_hashes(name):
    return [f"{name} {index}".encode() for index in range(NUM_TOKENS // BLOCK_SIZE)]


def test_blending_stops_while_prefixes_recur_and_resumes_within_one_cache_turnover():
    ledger, were_blended = SavingsLedger(BLOCK_SIZE, 7000), []
    for name in range(100):
        were_blended.append(send_first_question(ledger, name))
        send_second_question(ledger, name, were_blended[-1])
    assert were_blended == [True] + [False] * 99
    were_blended = [send_first_question(ledger, name) for name in range(100, 112)]
    assert were_blended == [False] * 10 + [True] * 2


def test_blending_continues_if_only_some_prefixes_recur():
    ledger = SavingsLedger(BLOCK_SIZE, 7000)
    were_blended = []
    for name in range(100):
        were_blended.append(send_first_question(ledger, name))
        if name % 2:
            send_second_question(ledger, name, were_blended[-1])
    assert not all(were_blended[:10])  # until the cache has turned over, losses weigh more
    assert all(were_blended[20:])


def test_blending_stays_stopped_if_only_its_estimated_savings_would_pay():
    ledger, num_blends = SavingsLedger(BLOCK_SIZE, 7000), 0
    for name in range(100):
        is_blended = send_first_question(ledger, name, num_reused_tokens=NUM_SAVED // 2)
        num_blends += is_blended
        if name % 2:
            send_second_question(ledger, name, is_blended)
    assert num_blends <= 3
