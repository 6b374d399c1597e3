"""Mixed traffic against a tiny model in a real vLLM engine.

The model has one layer, so blended KV equals exact KV, and a wrong block gives a wrong token.
"""

import random
from collections import Counter
from itertools import chain

import psutil

from tests.utils.engines import start_offline_engine
from tests.utils.models import make_tiny_model, random_token_ids, save_model

CONCURRENCY = 16
NUM_DOCUMENTS, NUM_DOCUMENT_TOKENS = 64, 120
NAMES = [f"{index}.md" for index in range(8)]
BYTES_PER_TOKEN = 2 * 2 * 32 * 4
SETTINGS = {
    "learn": True,
    "audit_share": 0.1,
    "host_gib": NUM_DOCUMENTS * NUM_DOCUMENT_TOKENS * BYTES_PER_TOKEN / 8 / 2**30,
}
NUM_CACHE_TOKENS = 2560  # far fewer than 16 requests need, so vLLM preempts
OPTIONS = [
    {},
    {"quality": "fast"},
    {"recompute_ratio": 0.2},
    {"recompute_ratio": 0.2},
    {"enabled": False},
    {"x": 1},
]


def sample_request(engine, rng, documents):
    from vllm.sampling_params import RequestOutputKind

    if rng.random() < 0.2:
        # A name usually has other content already, which the request replaces.
        options = rng.choice([{}, {"name": rng.choice(NAMES)}])
        return engine.make_request(rng.choice(documents), max_tokens=1, store=True, **options)
    if rng.random() < 0.06:
        return engine.make_request([1], max_tokens=1, delete=rng.sample(NAMES, 4))
    # A Zipf distribution, so that some requests hit while others evict.
    weights = [1 / rank for rank in range(1, NUM_DOCUMENTS + 1)]
    body = chain.from_iterable(rng.choices(documents, weights, k=rng.randint(1, 3)))
    token_ids = [*random_token_ids(6, 0), *body, *random_token_ids(10, rng.randrange(4))]
    is_stream = rng.random() < 0.3
    sampling = {
        "output_kind": RequestOutputKind.CUMULATIVE if is_stream else RequestOutputKind.FINAL_ONLY,
        **({"n": 2, "temperature": 0.7} if rng.random() < 0.1 else {}),
    }
    max_tokens = rng.choice((1, 4, 4, 90))
    return engine.make_request(
        token_ids, max_tokens=max_tokens, sampling=sampling, **rng.choice(OPTIONS)
    )


def check_output(output, params, reference_model):
    """Returns the request's skip reason, "deleted" if it deleted a document, or "blended"."""
    import torch

    assert all(choice.finish_reason == "length" for choice in output.outputs), output
    usage = output.kv_transfer_params["kvblend"]
    assert 0 <= usage["recomputed_tokens"] <= usage["matched_tokens"] <= usage["prompt_tokens"]
    assert usage["prompt_tokens"] == len(output.prompt_token_ids)
    if params.n == 1:
        answer = list(output.outputs[0].token_ids)
        input_ids = torch.tensor([[*output.prompt_token_ids, *answer[:-1]]])
        with torch.no_grad():
            logits = reference_model(input_ids, logits_to_keep=len(answer)).logits[0]
        assert (logits.max(-1).values - logits[range(len(answer)), answer]).max() < 1e-2
    return "deleted" if usage.get("deleted_documents") else usage.get("reason", "blended")


def assert_all_outcomes_occurred(outcomes):
    expected = ("blended", "no_match", "bad_option", "deleted", "aborted", "preempted", "pauses")
    for outcome in expected:
        assert outcomes[outcome], outcomes


def run_soak(directory, num_requests, reference_model=None, **arguments):
    """Returns the count of each outcome, and the resident MiB at each tenth of the run.

    Another `reference_model` must also blend exactly, and have one layer in each worker.
    """
    rng = random.Random(0)
    documents = [random_token_ids(NUM_DOCUMENT_TOKENS, 100 + seed) for seed in range(NUM_DOCUMENTS)]
    reference_model = reference_model or make_tiny_model("llama", {}, layers=1)
    model = save_model(directory, reference_model)
    outcomes, rss_mib, running = Counter(), [], {}
    with start_offline_engine(
        model,
        SETTINGS,
        max_num_seqs=CONCURRENCY,
        max_num_batched_tokens=256,
        scheduling_policy="priority",
        kv_cache_memory_bytes=NUM_CACHE_TOKENS * BYTES_PER_TOKEN,
        **arguments,
    ) as engine:
        llm_engine, num_sent, preempted_ids = engine.llm.llm_engine, 0, set()
        for name, document in zip(NAMES[:4], documents, strict=False):
            engine.store([document], name=name)
        while num_sent < num_requests or running:
            while num_sent < num_requests and len(running) < CONCURRENCY:
                prompt, params = sample_request(engine, rng, documents)
                running[str(num_sent)] = params
                llm_engine.add_request(str(num_sent), prompt, params, priority=rng.randrange(3))
                num_sent += 1
                if num_sent % (num_requests // 10) == 0:
                    rss_mib.append(psutil.Process().memory_info().rss >> 20)
            outputs = llm_engine.step()
            if rng.random() < 0.01:
                outputs += engine.pause(rng.choice(["keep", "wait"])).values()
                engine.resume()
                outcomes["pauses"] += 1
            for output in outputs:
                if output.finished:
                    params = running.pop(output.request_id)
                    outcomes[check_output(output, params, reference_model)] += 1
            requests = engine.scheduler.requests.values()
            preempted_ids |= {request.request_id for request in requests if request.num_preemptions}
            if running and rng.random() < 0.03:
                llm_engine.abort_request([aborted_id := rng.choice(sorted(running))])
                del running[aborted_id]
                outcomes["aborted"] += 1
        engine.drain_background_jobs()
        outcomes["preempted"] = len(preempted_ids)
        assert engine.num_used_blocks == 0
        assert not engine.scheduler.requests
        assert not engine.scheduler.connector.has_pending_push_work()
    return outcomes, rss_mib
