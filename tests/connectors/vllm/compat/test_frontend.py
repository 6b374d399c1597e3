"""What `kvblend_vllm.compat.frontend` assumes of vLLM, checked on real vLLM.

`test_responses.py` checks the request ids that only a server creates.
"""

import pytest

from kvblend_vllm.compat import frontend
from tests.connectors.vllm.helpers import RATIO, A, assert_implements, make_prompt
from tests.utils.engines import LINEAR_COST, start_offline_engine

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def engine(tiny_model):
    with start_offline_engine(tiny_model, cost_profile=LINEAR_COST) as engine:
        engine.store([A])
        yield engine


@pytest.fixture
def requests(engine, monkeypatch):
    """The requests that the connector receives."""
    requests, connector = [], engine.scheduler.connector
    on_new_request = connector.on_new_request

    def record_request(request):
        requests.append(request)
        on_new_request(request)

    monkeypatch.setattr(connector, "on_new_request", record_request)
    return requests


def test_every_step_of_a_beam_search_has_lost_its_options(engine, requests):
    from vllm.sampling_params import BeamSearchParams

    params = BeamSearchParams(beam_width=2, max_tokens=2, ignore_eos=True)
    engine.llm.beam_search([{"prompt_token_ids": make_prompt(A, seed=1)}], params)
    assert len(requests) == 3
    assert all(map(frontend.may_have_lost_options, requests))


def test_an_ordinary_request_has_not_lost_its_options(engine, requests):
    from vllm import SamplingParams

    extra_args = {"kv_transfer_params": {"kvblend": {}}}
    all_params = [
        SamplingParams(max_tokens=1, logprobs=2),
        SamplingParams(max_tokens=1, detokenize=False),
        SamplingParams(max_tokens=1, logprobs=2, detokenize=False, extra_args=extra_args),
    ]
    engine.llm.generate([{"prompt_token_ids": A[:8]}] * 3, all_params, use_tqdm=False)
    assert list(map(frontend.may_have_lost_options, requests)) == [False] * 3
    assert list(map(frontend.get_response_part, requests)) == [None] * 3


def test_only_the_choices_of_one_prompt_share_a_response_id(engine, requests):
    request = engine.make_request(A[:8], max_tokens=1, sampling={"n": 2, "temperature": 1})
    engine.generate_batch([request, request])
    parts = list(map(frontend.get_response_part, requests))
    assert [part.choice_index for part in parts] == [0, 1, 0, 1]
    assert parts[0].response_id == parts[1].response_id != parts[2].response_id


def test_take_events_can_find_the_outputs_of_its_step(engine, requests, monkeypatch):
    outputs = []
    monkeypatch.setattr(
        engine.scheduler.connector,
        "take_events",
        lambda: outputs.extend(frontend.find_step_outputs()) or (),
    )
    engine.generate(A[:8], max_tokens=3)
    assert [output.request_id for output in outputs] == [requests[0].request_id] * 3
    assert_implements(outputs[0], frontend.EngineOutput)
    assert list(frontend.find_step_outputs()) == []


def test_the_output_that_completes_a_stop_string_delivers_its_transfer_params(engine, requests):
    prompt, params = engine.make_request(make_prompt(A, seed=2), max_tokens=8, **RATIO)
    (expected,) = engine.llm.generate(prompt, params, use_tqdm=False)
    stop_string = engine.llm.get_tokenizer().decode(expected.outputs[0].token_ids[:2])[-1]
    assert engine.llm.reset_prefix_cache()  # a retry would blend its last block differently
    prompt, params = engine.make_request(
        make_prompt(A, seed=2), max_tokens=8, sampling={"stop": [stop_string]}, **RATIO
    )
    (output,) = engine.llm.generate(prompt, params, use_tqdm=False)
    assert list(map(frontend.has_stop_strings, requests)) == [False, True]
    assert output.outputs[0].stop_reason == stop_string
    assert len(output.outputs[0].token_ids) <= 2
    assert output.kv_transfer_params["kvblend"]["matched_tokens"] > 150
