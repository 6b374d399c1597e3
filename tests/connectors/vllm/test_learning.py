"""Encodes within requests and on an idle engine. The model has one layer, so a blend is exact."""

from itertools import count
from unittest.mock import patch

import pytest

from tests.connectors.vllm.helpers import finish_requests, get_worker, make_prompt
from tests.utils.engines import IS_NATIVE, LINEAR_COST, assert_same_output, start_offline_engine
from tests.utils.models import random_token_ids, save_tiny_model
from tests.utils.wait import wait_until

pytestmark = [pytest.mark.vllm, *[pytest.mark.matrix] * IS_NATIVE]

SEEDS = count(1000)
MAX_MODEL_LEN = 1024
START_OF_MESSAGE, END_OF_MESSAGE = 1, 2


@pytest.fixture(scope="module")
def shared_engine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("learning")
    overrides = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = save_tiny_model(directory, overrides=overrides, layers=1)
    # With `fast`, the cost of a blend depends little on the prompt's length.
    settings = {"learn": True, "quality": "fast", "audit_share": 0, "disk_path": f"{directory}/kv"}
    arguments = {"block_size": 32, "num_gpu_blocks_override": 257, "max_model_len": MAX_MODEL_LEN}
    with start_offline_engine(model, settings, LINEAR_COST, **arguments) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    idle_encodes = get_scheduler(shared_engine)._learning._idle
    idle_encodes._balance = idle_encodes._max_balance
    yield shared_engine
    shared_engine.drain_background_jobs()
    assert shared_engine.num_used_blocks == 0
    assert not get_scheduler(shared_engine)._learning._inline._jobs
    assert shared_engine.llm.reset_prefix_cache()


def get_scheduler(engine):
    return engine.scheduler.connector._scheduler


def make_text(num_tokens):
    return random_token_ids(num_tokens, next(SEEDS))


def make_new_prompt(*texts):
    return make_prompt(*texts, seed=next(SEEDS))


def send_prompt(engine, token_ids, **options):
    """Returns the usage, after all background work."""
    reply = engine.generate(token_ids, max_tokens=1, **options)
    engine.drain_background_jobs()
    return reply.usage


def make_seen_text(engine, num_tokens=400):
    text = make_text(num_tokens)
    send_prompt(engine, make_new_prompt(text))
    return text


def add_request(engine, request_id, token_ids, **options):
    request = engine.make_request(token_ids, max_tokens=1, **options)
    engine.llm.llm_engine.add_request(request_id, *request)


def get_usage(output):
    return output.kv_transfer_params["kvblend"]


def list_cached_keys():
    return {info.key for info in get_worker()._store._local_cache.list_infos()}


def start_stalled_request(engine, request_id, text):
    """The request waits for an encode that cannot start. Returns the blocks that prevent it."""
    engine.drain_background_jobs()
    block_pool = engine.scheduler.kv_cache_manager.block_pool
    blocks = block_pool.get_new_blocks(block_pool.get_num_free_blocks() - 2)
    add_request(engine, request_id, make_new_prompt(text))
    for _ in range(3):
        assert not engine.llm.llm_engine.step()
    assert get_scheduler(engine)._jobs.starved_order
    return blocks


def free_blocks(engine, blocks):
    engine.scheduler.kv_cache_manager.block_pool.free_blocks(blocks)


class TestWithinARequest:
    def test_the_second_request_matches_and_is_not_billed_as_cached(self, engine):
        text = make_seen_text(engine)
        outputs = []
        for _ in range(2):
            add_request(engine, "request", make_new_prompt(text))
            outputs.append(finish_requests(engine)["request"])
            assert not get_scheduler(engine)._jobs
        second, third = map(get_usage, outputs)
        assert second["matched_tokens"] == second["encoded_tokens"] == pytest.approx(400, abs=4)
        assert (outputs[0].num_cached_tokens, "encoded_tokens" in third) == (0, False)
        assert outputs[1].num_cached_tokens == third["matched_tokens"] - third["recomputed_tokens"]

    def test_the_output_equals_prefill_and_nothing_is_persisted(self, engine):
        prompt = make_new_prompt(make_seen_text(engine))
        reply = engine.generate(prompt)
        assert reply.usage["encoded_tokens"]
        assert_same_output(reply, engine.generate(prompt, enabled=False))
        (disk,) = get_scheduler(engine)._registry._catalog.tiers
        assert not list_cached_keys() & set(disk.list_keys())

    def test_text_recurs_only_within_a_tenant(self, engine):
        text = make_seen_text(engine)
        usages = [send_prompt(engine, make_new_prompt(text), salt="other") for _ in range(2)]
        assert (usages[0]["reason"], usages[1]["encoded_tokens"] > 390) == ("no_match", True)

    def test_concurrent_requests_share_one_encode(self, engine):
        text = make_seen_text(engine)
        requests = [engine.make_request(make_new_prompt(text), max_tokens=1) for _ in range(3)]
        usages = [reply.usage for reply in engine.generate_batch(requests)]
        assert all(usage["matched_tokens"] > 390 for usage in usages)
        assert ["encoded_tokens" in usage for usage in usages] == [True, False, False]

    @pytest.mark.parametrize("cause", ["low_match", "too_slow", "forced", "prefix_cached"])
    def test_a_span_that_is_not_worth_a_wait_is_encoded_in_the_background(self, engine, cause):
        text = make_text(60 if cause in ("low_match", "too_slow") else 400)
        first_prompt = make_new_prompt(text)
        for _ in range(2 if cause == "prefix_cached" else 1):
            send_prompt(engine, first_prompt)
        suffix = make_text(800 if cause == "low_match" else 0)
        options = {"recompute_ratio": 0.1} if cause == "forced" else {}
        usage = send_prompt(engine, make_new_prompt(text, suffix), **options)
        assert (usage["reason"], "encoded_tokens" in usage) == ("no_match", False)
        usage = send_prompt(engine, make_new_prompt(text), recompute_ratio=0.1)
        assert usage["matched_tokens"] == pytest.approx(len(text), abs=4)

    def test_a_request_waits_for_free_blocks(self, engine):
        free_blocks(engine, start_stalled_request(engine, "request", make_seen_text(engine)))
        assert get_usage(finish_requests(engine)["request"])["encoded_tokens"] > 390

    def test_the_encode_does_not_evict_the_requests_prefix(self, engine):
        from kvblend_vllm.compat.scheduler import count_uncached_free_blocks

        prefix = make_text(128)
        send_prompt(engine, [*prefix, 5])
        text = make_seen_text(engine)
        send_prompt(engine, make_text(200))
        block_pool = engine.scheduler.kv_cache_manager.block_pool
        # The prefix is now the least recently used of the free blocks.
        blocks = block_pool.get_new_blocks(count_uncached_free_blocks(block_pool, 1000))
        add_request(engine, "request", [*prefix, *text[:380], *make_text(12)])
        output = finish_requests(engine)["request"]
        free_blocks(engine, blocks)
        assert (get_usage(output)["encoded_tokens"] > 370, output.num_cached_tokens) == (True, 128)

    def test_a_timeout_is_a_miss(self, engine):
        blocks = start_stalled_request(engine, "request", make_seen_text(engine))
        with patch("kvblend_vllm.scheduler.inline_encodes.time") as clock:
            clock.monotonic.return_value = float("inf")
            engine.llm.llm_engine.step()
        assert get_scheduler(engine)._jobs.starved_order is None
        free_blocks(engine, blocks)
        usage = get_usage(finish_requests(engine)["request"])
        assert (usage["reason"], "encoded_tokens" in usage) == ("no_match", False)

    def test_a_failed_encode_is_a_miss(self, engine):
        prompt = make_new_prompt(make_seen_text(engine))
        with patch.object(get_worker()._store, "allocate_on_host", side_effect=MemoryError):
            reply = engine.generate(prompt)
        assert (reply.usage["reason"], "encoded_tokens" in reply.usage) == ("no_match", False)
        assert_same_output(reply, engine.generate(prompt, salt="uncached", enabled=False))

    def test_an_abort_moves_the_encode_to_the_background(self, engine):
        text = make_seen_text(engine)
        blocks = start_stalled_request(engine, "aborted", text)
        engine.llm.llm_engine.abort_request(["aborted"])
        free_blocks(engine, blocks)
        engine.drain_background_jobs()
        usage = send_prompt(engine, make_new_prompt(text))
        assert (usage["matched_tokens"] > 390, "encoded_tokens" in usage) == (True, False)

    @pytest.mark.parametrize("mode", ["keep", "wait"])
    def test_a_pause_and_a_reset_do_not_wait_for_the_encode(self, engine, mode):
        free_blocks(engine, start_stalled_request(engine, "request", make_seen_text(engine)))
        assert engine.pause(mode) == {}
        engine.resume()
        assert get_usage(finish_requests(engine)["request"])["matched_tokens"] > 390

    def test_a_deletion_during_the_encode_removes_the_chunk(self, engine):
        document = make_text(440)
        engine.store([document], name="deleted.md")
        excerpt, registry = document[5:-20], get_scheduler(engine)._registry
        # The excerpt must miss, wherever the document's chunks start.
        excerpt[::24] = make_text(len(excerpt[::24]))
        send_prompt(engine, make_new_prompt(excerpt))
        keys = list_cached_keys()
        blocks = start_stalled_request(engine, "request", excerpt)
        (state,) = get_scheduler(engine)._states.values()
        deletion = registry.documents.delete(state.tenant, ["deleted.md"], [None])
        wait_until(deletion.poll)
        free_blocks(engine, blocks)
        assert get_usage(finish_requests(engine)["request"])["reason"] == "no_match"
        engine.drain_background_jobs()
        assert list_cached_keys() <= keys


def make_message(num_tokens=100):
    return [START_OF_MESSAGE, *make_text(num_tokens), END_OF_MESSAGE]


def join_messages(messages):
    return [token_id for message in messages for token_id in message] + [START_OF_MESSAGE]


def run_conversation(engine, num_messages=8):
    """Returns the messages, of which the first is a system prompt, and each turn's usage."""
    messages = [make_message(40), *(make_message() for _ in range(num_messages - 1))]
    ends = range(2, num_messages + 1, 2)
    return messages, [send_prompt(engine, join_messages(messages[:end])) for end in ends]


def generate_answer(engine, prompt):
    """Returns a complete message, after all background work."""
    # The model repeats one new token, and ends its answer as soon as `min_tokens` allows.
    logit_bias = {make_text(1)[0]: 50, END_OF_MESSAGE: 100}
    sampling = {"min_tokens": 30, "ignore_eos": False, "logit_bias": logit_bias}
    answer = engine.generate(prompt, max_tokens=40, sampling=sampling).token_ids
    assert answer[-1] == END_OF_MESSAGE
    engine.drain_background_jobs()
    return answer


def compact_history(messages):
    return join_messages([messages[0], make_message(30), *messages[-4:], make_message(20)])


class TestWhenIdle:
    def test_a_conversation_stays_exact_until_it_is_compacted(self, engine):
        messages, usages = run_conversation(engine)
        assert {usage["reason"] for usage in usages} == {"no_match"}
        prompt = compact_history(messages)
        reply = engine.generate(prompt)
        assert (reply.usage["matched_tokens"], "encoded_tokens" in reply.usage) == (4 * 102, False)
        assert_same_output(reply, engine.generate(prompt, enabled=False))

    def test_a_conversation_stays_exact_after_the_prefix_cache_is_reset(self, engine):
        messages, _ = run_conversation(engine)
        assert engine.llm.reset_prefix_cache()
        assert send_prompt(engine, join_messages(messages))["reason"] == "no_match"

    def test_a_new_timestamp_matches_the_history_and_the_generated_answer(self, engine):
        messages, _ = run_conversation(engine, 4)
        prompt = join_messages([*messages, make_message(), make_message()])
        answer = generate_answer(engine, prompt)
        history = prompt[len(messages[0]) :] + answer
        usage = send_prompt(engine, join_messages([make_message(40), history, make_message(20)]))
        assert (usage["matched_tokens"], "encoded_tokens" in usage) == (len(history), False)

    def test_a_short_question_shares_a_chunk_with_its_answer(self, engine):
        messages, _ = run_conversation(engine, 4)
        keys, question = list_cached_keys(), make_message(20)
        prompt = join_messages([*messages, question])
        answer = generate_answer(engine, prompt)
        assert len(list_cached_keys() - keys) == 1
        history = prompt[len(messages[0]) :] + answer
        usage = send_prompt(engine, join_messages([make_message(40), history, make_message(20)]))
        assert usage["matched_tokens"] == len(history)
        assert len(list_cached_keys() - keys) == 2  # the new question

    def test_a_long_stored_prefix_of_a_message_is_not_encoded_again(self, engine):
        messages, _ = run_conversation(engine, 2)
        original = make_message(400)
        send_prompt(engine, join_messages([*messages, original]))
        messages, _ = run_conversation(engine, 2)
        edited = [*original[:300], *make_text(100), END_OF_MESSAGE]
        send_prompt(engine, join_messages([*messages, edited]))
        infos = get_worker()._store._local_cache.list_infos()
        assert edited[256:] in [info.token_ids.tolist() for info in infos]

    def test_single_turns_and_other_tenants_get_no_chunks(self, engine):
        keys, examples = list_cached_keys(), [make_message() for _ in range(3)]
        for _ in range(3):
            send_prompt(engine, join_messages([*examples, make_message()]))
        assert list_cached_keys() == keys
        messages, _ = run_conversation(engine)
        assert send_prompt(engine, compact_history(messages), salt="other")["reason"] == "no_match"

    def test_nothing_is_encoded_while_a_request_runs(self, engine):
        keys, llm_engine = list_cached_keys(), engine.llm.llm_engine
        llm_engine.add_request("decoding", *engine.make_request(make_text(5), max_tokens=20))
        messages = [make_message() for _ in range(6)]
        for end in (2, 4, 6):
            add_request(engine, str(end), join_messages(messages[:end]))
            for _ in range(3):
                llm_engine.step()
        finish_requests(engine)
        assert list_cached_keys() == keys
        engine.drain_background_jobs()
        assert len(list_cached_keys() - keys) == 5

    def test_unused_chunks_stop_the_encoding_until_a_history_is_compacted(self, engine):
        def count_encoded_messages():
            keys = list_cached_keys()
            messages, _ = run_conversation(engine)
            return len(list_cached_keys() - keys), messages

        results = [count_encoded_messages() for _ in range(7)]
        counts = [num_messages for num_messages, _ in results]
        assert (counts[0], counts[-1]) == (7, 0)
        assert 102 * sum(counts) <= 4 * MAX_MODEL_LEN + 102
        send_prompt(engine, compact_history(results[-1][1]))
        assert count_encoded_messages()[0] > 0

    def test_chunks_replace_only_unused_messages(self, engine):
        idle_encodes, store = get_scheduler(engine)._learning._idle, get_worker()._store
        used_messages, _ = run_conversation(engine)
        assert send_prompt(engine, compact_history(used_messages))["matched_tokens"]
        useful_keys = list_cached_keys() - idle_encodes._unused.keys()
        num_bytes = store.get_stats()["host"].bytes
        with patch.object(idle_encodes, "_max_tier_bytes", num_bytes):
            messages, _ = run_conversation(engine, 4)
        assert store.get_stats()["host"].bytes <= num_bytes
        assert useful_keys <= list_cached_keys()
        assert send_prompt(engine, compact_history(messages))["matched_tokens"] == 3 * 102
