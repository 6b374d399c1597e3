"""The counts in a response cover all its prompts and choices, on each API of `vllm serve`."""

import json
import re
from itertools import count
from urllib.request import Request as HttpRequest
from urllib.request import urlopen

import pytest

from kvblend.usage import Usage
from tests.utils.engines import IS_NATIVE
from tests.utils.texts import PASSAGES
from tests.utils.wait import wait_until

pytestmark = pytest.mark.vllm

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
DOCUMENT = PASSAGES[0]
UNKNOWN_TEXT = "A short prompt that has no stored text."
# Any text has one of these within a few tokens.
STOP_STRINGS = [" ", "e", "\n", "."]
_prompt_counter = count()


def make_matching_prompt():
    """It shares no block with an earlier prompt, so only a blend can reuse `DOCUMENT`."""
    return f"{next(_prompt_counter)} is the number of this note.\n\n{DOCUMENT}\n\nIn summary,"


def make_messages():
    return [{"role": "user", "content": make_matching_prompt()}]


def get_counts(reply):
    return reply["kv_transfer_params"]["kvblend"]


def get_request_count(server, outcome):
    pattern = rf'^vllm:kvblend_requests_total\S*outcome="{outcome}"\S* (\S+)$'
    return sum(map(float, re.findall(pattern, server.get_text("/metrics"), re.M)))


@pytest.fixture(scope="module")
def post(server):
    def post(path, options=None, **body):
        """Returns the reply, or the events of a stream."""
        defaults = {
            "model": server.model,
            "temperature": 0,
            "max_tokens": 1,
            "cache_salt": "test_responses",
            "kv_transfer_params": {"kvblend": options or {"recompute_ratio": 0.1}},
        }
        data = json.dumps(defaults | body).encode()
        request = HttpRequest(server.url + path, data, {"Content-Type": "application/json"})
        with urlopen(request, timeout=120) as response:
            text = response.read().decode()
        if body.get("stream"):
            return [json.loads(event) for event in re.findall(r"^data: ({.*)$", text, re.M)]
        return json.loads(text)

    post(COMPLETIONS, {"store": True}, prompt=DOCUMENT)
    post(COMPLETIONS, prompt=[UNKNOWN_TEXT] * 2)  # from now on, this tenant's lists are awaited
    return post


@pytest.fixture(scope="module")
def document_tokens(post):
    """The tokens that one matching prompt matches."""
    num_tokens = get_counts(post(COMPLETIONS, prompt=make_matching_prompt()))["matched_tokens"]
    assert num_tokens > 50
    return num_tokens


def assert_blended(counts, num_prompt_tokens, num_matched_tokens):
    assert counts["prompt_tokens"] == num_prompt_tokens
    assert counts["matched_tokens"] == pytest.approx(num_matched_tokens, abs=8)
    assert "reason" not in counts


@pytest.mark.parametrize(
    "arguments",
    [{}, {"n": 2, "temperature": 0.5}, {"stop": STOP_STRINGS, "max_tokens": 20}],
    ids=["one_token", "choices", "stop"],
)
def test_the_counts_of_a_list_are_the_sum_of_its_prompts(post, document_tokens, arguments):
    prompts = [UNKNOWN_TEXT, make_matching_prompt(), make_matching_prompt()]
    reply = post(COMPLETIONS, prompt=prompts, **arguments)
    assert_blended(get_counts(reply), reply["usage"]["prompt_tokens"], 2 * document_tokens)


def test_a_tenants_first_list_never_calls_a_blended_answer_exact(server, post):
    post(COMPLETIONS, {"store": True}, prompt=DOCUMENT, cache_salt="first list")
    outcomes = ("blended", "late_prompt")
    before = [get_request_count(server, outcome) for outcome in outcomes]
    reply = post(
        COMPLETIONS, prompt=[UNKNOWN_TEXT, make_matching_prompt()], cache_salt="first list"
    )
    wait_until(lambda: [get_request_count(server, outcome) for outcome in outcomes] != before)
    was_blended = get_request_count(server, "blended") > before[0]
    if reply.get("kv_transfer_params"):
        assert bool(get_counts(reply)["matched_tokens"]) == was_blended


def test_a_list_without_a_match_has_a_reason(post):
    reply = post(COMPLETIONS, prompt=[UNKNOWN_TEXT, "Another one."])
    assert get_counts(reply) == {
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "matched_tokens": 0,
        "recomputed_tokens": 0,
        "reason": "no_match",
    }


def test_a_stored_list_reports_the_error_of_any_document(post):
    counts = get_counts(post(COMPLETIONS, {"store": True}, prompt=[DOCUMENT, "Too short."]))
    assert "error" in counts
    assert "document" not in counts


def test_responses_with_the_same_client_chosen_id_are_counted_separately(post):
    post(COMPLETIONS, prompt=[UNKNOWN_TEXT, make_matching_prompt()], request_id="same")
    reply = post(COMPLETIONS, prompt=UNKNOWN_TEXT, request_id="same")
    assert get_counts(reply)["prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert get_counts(reply)["reason"] == "no_match"


def test_a_chat_that_ends_on_a_stop_string_has_counts(post, document_tokens):
    arguments = {"stop": STOP_STRINGS, "max_tokens": 20, "n": 2, "temperature": 0.5}
    reply = post(CHAT, messages=make_messages(), **arguments)
    assert {choice["stop_reason"] for choice in reply["choices"]} <= {*STOP_STRINGS}
    assert_blended(get_counts(reply), reply["usage"]["prompt_tokens"], document_tokens)


def test_the_anthropic_api_has_counts_after_a_stop_sequence(post, document_tokens):
    arguments = {"stop_sequences": STOP_STRINGS, "max_tokens": 20}
    reply = post("/v1/messages", messages=make_messages(), **arguments)
    assert reply["usage"]["output_tokens"] < 20
    assert get_counts(reply)["matched_tokens"] == pytest.approx(document_tokens, abs=8)


def test_the_responses_api_has_counts_in_a_stream(post, document_tokens):
    arguments = {"max_output_tokens": 20, "stop": STOP_STRINGS, "stream": True}
    reply = post("/v1/responses", input=make_matching_prompt(), **arguments)[-1]["response"]
    assert_blended(get_counts(reply), reply["usage"]["input_tokens"], document_tokens)


@pytest.mark.parametrize("arguments", [{}, {"stop": STOP_STRINGS, "max_tokens": 20}])
def test_the_last_choice_event_of_a_stream_has_the_totals(post, document_tokens, arguments):
    prompts = [make_matching_prompt(), UNKNOWN_TEXT, make_matching_prompt()]
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    *events, usage_event = post(COMPLETIONS, prompt=prompts, **stream, **arguments)
    if IS_NATIVE:  # vLLM 0.32 sends none
        assert not any(event.get("kv_transfer_params") for event in events)
    else:
        num_prompt_tokens = usage_event["usage"]["prompt_tokens"]
        assert_blended(get_counts(events[-1]), num_prompt_tokens, 2 * document_tokens)


def test_batch_chat_passes_options_and_has_no_counts(server, post):
    expected = get_request_count(server, "disabled") + 2
    messages = [[{"role": "user", "content": text}] for text in ("One.", "Two.")]
    reply = post(f"{CHAT}/batch", {"enabled": False}, messages=messages)
    assert not reply.get("kv_transfer_params")
    wait_until(lambda: get_request_count(server, "disabled") == expected)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": make_matching_prompt(), "use_beam_search": True}),
        (CHAT, {"messages": make_messages(), "use_beam_search": True}),
        ("/generative_scoring", {"query": "Is it?", "items": [" Yes"], "label_token_ids": [5, 6]}),
    ],
    ids=["completions_beam_search", "chat_beam_search", "scoring"],
)
def test_an_api_that_drops_options_is_bypassed(server, post, path, body):
    expected = get_request_count(server, "options_dropped") + 1
    assert not post(path, {"enabled": False}, **body).get("kv_transfer_params")
    wait_until(lambda: get_request_count(server, "options_dropped") == expected)


class TestResponseTracker:
    """Orders of events that a server cannot be made to produce, with vLLM's `Request`."""

    EXACT = Usage(prompt_tokens=10, matched_tokens=0, recomputed_tokens=0, reason="no_match")
    BLENDED = Usage(prompt_tokens=100, matched_tokens=80, recomputed_tokens=8)

    @pytest.fixture(autouse=True)
    def create_tracker(self):
        from kvblend_vllm.scheduler.responses import ResponseTracker

        self.time = 0.0
        self.tracker = ResponseTracker(lambda: self.time)

    def add_request(self, request_id, cache_salt=None, is_streamed=False):
        from vllm.sampling_params import RequestOutputKind, SamplingParams
        from vllm.v1.request import Request

        kind = RequestOutputKind.DELTA if is_streamed else RequestOutputKind.FINAL_ONLY
        params = SamplingParams(output_kind=kind)
        request = Request(f"{request_id}-0123abcd", [1], params, None, cache_salt=cache_salt)
        self.tracker.add_request(request)
        return request

    def finish_request(self, request, usage):
        return (self.tracker.finish_request(request, usage) or {}).get("kvblend")

    def test_the_first_prompt_waits_for_the_timeout_and_for_the_counts_of_the_others(self):
        self.add_request("cmpl-earlier-1")
        first = self.add_request("cmpl-a-0")
        assert self.tracker.must_wait(first)
        second = self.add_request("cmpl-a-1")
        self.time += 1
        assert self.tracker.must_wait(first)
        assert not self.tracker.must_wait(second)
        assert self.tracker.can_report_blend(second)
        self.tracker.record_usage(second, self.BLENDED)
        assert not self.tracker.must_wait(first)
        assert self.finish_request(first, self.EXACT) == {
            "prompt_tokens": 110,
            "matched_tokens": 80,
            "recomputed_tokens": 8,
        }

    @pytest.mark.parametrize("request_id", ["cmpl-a-0", "chatcmpl-a", "0_chatcmpl-a", "resp_a_0"])
    def test_streams_and_other_apis_do_not_wait(self, request_id):
        is_streamed = request_id.startswith("cmpl")
        assert not self.tracker.must_wait(self.add_request(request_id, is_streamed=is_streamed))

    def test_a_prompt_is_not_blended_once_the_first_prompt_cannot_report_it(self):
        first, preempted = self.add_request("cmpl-a-0"), self.add_request("cmpl-a-1")
        self.tracker.record_usage(preempted, self.EXACT)
        self.time += 1
        assert not self.tracker.must_wait(first)
        assert self.finish_request(first, self.EXACT)["reason"] == "no_match"
        late, without_first = self.add_request("cmpl-a-2"), self.add_request("cmpl-b-1")
        assert not any(map(self.tracker.can_report_blend, (preempted, late, without_first)))

    def test_a_response_has_no_counts_if_its_first_prompt_ends_during_anothers_blend(self):
        first = self.add_request("cmpl-a-0")
        assert not self.tracker.must_wait(first)
        second = self.add_request("cmpl-a-1")
        assert self.tracker.can_report_blend(second)
        assert self.finish_request(first, self.EXACT) is None

    def test_only_a_tenant_that_recently_sent_a_list_waits_for_further_prompts(self):
        self.add_request("cmpl-a-1", "lists")
        assert not self.tracker.must_wait(self.add_request("cmpl-b-0", "single prompts"))
        assert self.tracker.must_wait(self.add_request("cmpl-c-0", "lists"))
        self.time += 601
        assert not self.tracker.must_wait(self.add_request("cmpl-d-0", "lists"))

    def test_an_aborted_prompt_does_not_block_the_first(self):
        first, second = self.add_request("cmpl-a-0"), self.add_request("cmpl-a-1")
        self.time += 1
        self.finish_request(second, self.EXACT)
        assert not self.tracker.must_wait(first)

    def test_a_prompt_counts_once_and_is_blended_if_any_choice_is(self):
        first, second = self.add_request("0_chatcmpl-a"), self.add_request("1_chatcmpl-a")
        assert self.finish_request(first, self.BLENDED) is None
        counts = self.finish_request(second, self.EXACT)
        assert counts == {"prompt_tokens": 100, "matched_tokens": 80, "recomputed_tokens": 8}

    @pytest.mark.parametrize("request_id", ["0_chatcmpl-a", "1_chatcmpl-a", "resp_a_1"])
    def test_no_reason_is_given_if_another_engine_has_a_part(self, request_id):
        assert self.finish_request(self.add_request(request_id), self.EXACT) is None

    def test_the_turns_of_a_tool_loop_are_summed_within_one_tenant(self):
        self.finish_request(self.add_request("resp_a_0", "tenant"), self.BLENDED)
        assert self.finish_request(self.add_request("resp_a_1", "other"), self.EXACT) is None
        counts = self.finish_request(self.add_request("resp_a_1", "tenant"), self.EXACT)
        assert counts == {"prompt_tokens": 110, "matched_tokens": 80, "recomputed_tokens": 8}

    def test_no_match_is_the_reason_only_if_no_prompt_matches(self):
        first, second = self.add_request("cmpl-a-0"), self.add_request("cmpl-a-1")
        usage = Usage(prompt_tokens=9, matched_tokens=0, recomputed_tokens=0, reason="look_alike")
        self.finish_request(second, usage)
        assert self.finish_request(first, self.EXACT)["reason"] == "look_alike"

    def test_finished_responses_are_evicted_oldest_first(self, monkeypatch):
        monkeypatch.setattr("kvblend_vllm.scheduler.responses._MAX_FINISHED_REQUESTS", 2)
        for name in "abc":
            self.finish_request(self.add_request(f"resp_{name}_0"), self.BLENDED)
        assert self.finish_request(self.add_request("resp_c_1"), self.EXACT)["matched_tokens"] == 80
        assert self.finish_request(self.add_request("resp_a_1"), self.EXACT) is None
