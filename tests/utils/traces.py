"""Seeded request traces, and the tokens that a real engine computes for them."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import batched, chain

from tests.utils.engines import LINEAR_COST, record_batch_sizes, start_offline_engine
from tests.utils.models import random_token_ids, save_tiny_model

MAX_MODEL_LEN = 2560
NUM_PASSAGES, NUM_PASSAGE_TOKENS = 48, 170


class Texts:
    """The random texts of one trace. `stored` is stored before the first request."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.passages = [self.make_text(NUM_PASSAGE_TOKENS) for _ in range(NUM_PASSAGES)]
        self.stored = list(self.passages)

    def make_text(self, num_tokens):
        return random_token_ids(num_tokens, self.rng.random())

    def sample_passages(self, num_passages):
        return list(chain.from_iterable(self.rng.sample(self.passages, num_passages)))

    def make_rag_prompt(self, system_prompt, num_passages=2):
        return system_prompt + self.sample_passages(num_passages) + self.make_text(16)


def make_constant_system_trace(texts, num_requests):
    """A long system prompt, of which one short paragraph is stored."""
    system_prompt = texts.make_text(1200)
    texts.stored.append(system_prompt[40:65])
    return [texts.make_rag_prompt(system_prompt) for _ in range(num_requests)]


def make_stored_system_trace(texts, num_requests):
    system_prompt = texts.make_text(800)
    texts.stored.append(system_prompt)
    return [texts.make_rag_prompt(system_prompt) for _ in range(num_requests)]


def make_dated_system_trace(texts, num_requests):
    """The date changes every eight requests, and the instructions after it are learned."""
    instructions, prompts = texts.make_text(600), []
    for index in range(num_requests):
        if index % 8 == 0:
            date = texts.make_text(6)
        prompts.append(date + instructions + texts.make_text(120))
    return prompts


def make_chat_trace(texts, num_requests):
    """Four conversations at a time, of five turns each. Every other turn quotes a passage."""
    system_prompt, prompts = texts.make_text(200), []
    for index in range(num_requests):
        turn = index // 4 % 5
        history = prompts[-4] + texts.make_text(40) if turn else system_prompt
        prompts.append(texts.make_rag_prompt(history, 1 - turn % 2))
    return prompts


def make_rag_trace(texts, num_requests):
    """Five passages each, with a Zipf distribution."""
    system_prompt, prompts = texts.make_text(40), []
    weights = [1 / rank for rank in range(1, NUM_PASSAGES + 1)]
    for _ in range(num_requests):
        passages = chain.from_iterable(texts.rng.choices(texts.passages, weights, k=5))
        prompts.append([*system_prompt, *passages, *texts.make_text(16)])
    return prompts


def make_repeated_documents_trace(texts, num_requests):
    """Two questions about each set of passages, which is the worst case for blending."""
    system_prompt = texts.make_text(40)
    contexts = [system_prompt + texts.sample_passages(4) for _ in range(num_requests // 2)]
    return [context + texts.make_text(16) for context in contexts for _ in range(2)]


def make_miss_trace(texts, num_requests):
    system_prompt = texts.make_text(40)
    return [system_prompt + texts.make_text(500) for _ in range(num_requests)]


def make_mixed_trace(texts, num_requests):
    makers = [make for make in TRACES.values() if make is not make_mixed_trace]
    traces = [make(texts, num_requests // 4) for make in makers]
    return list(chain.from_iterable(zip(*traces, strict=False)))


TRACES: dict[str, Callable] = {
    "constant system prompt": make_constant_system_trace,
    "stored system prompt": make_stored_system_trace,
    "dated system prompt": make_dated_system_trace,
    "chats": make_chat_trace,
    "RAG": make_rag_trace,
    "repeated documents": make_repeated_documents_trace,
    "all misses": make_miss_trace,
    "mixed": make_mixed_trace,
}


@dataclass
class TokenCounts:
    """Tokens that went through the model. Storing the documents is not counted."""

    request_path: int = 0
    background: int = 0


def save_trace_model(directory):
    overrides = {"max_position_embeddings": MAX_MODEL_LEN}
    return save_tiny_model(directory, overrides=overrides, layers=1)


def start_trace_engine(model, *, is_stock):
    """Default settings, with a cost profile under which the tiny model blends like a large one."""
    arguments = {"max_model_len": MAX_MODEL_LEN, "block_size": 32, "kv_cache_memory_bytes": 2**26}
    if is_stock:
        return start_offline_engine(model, kv_transfer_config=None, **arguments)
    return start_offline_engine(model, {"learn": True}, LINEAR_COST, **arguments)


def count_tokens(engine, prompts, concurrency):
    """Send `prompts` in batches of `concurrency`, and count the model's input tokens."""
    from kvblend_vllm.offline.token_counter import TokenCounter

    counter = TokenCounter(engine.llm)
    with record_batch_sizes(engine.llm) as batch_sizes:
        for batch in batched(prompts, concurrency, strict=False):
            engine.generate_batch([engine.make_request(prompt, max_tokens=1) for prompt in batch])
        num_background_tokens = counter.take_counts().background
    return TokenCounts(sum(batch_sizes) - num_background_tokens, num_background_tokens)


def replay_traces(model, cases, num_requests, seed=0):
    """For each (trace name, concurrency): the counts of stock vLLM and those with kvblend."""
    texts = {case: Texts(seed) for case in cases}
    prompts = {case: TRACES[case[0]](texts[case], num_requests) for case in cases}
    stock, blended = {}, {}
    with start_trace_engine(model, is_stock=True) as engine:
        for case in cases:
            assert engine.llm.reset_prefix_cache()
            stock[case] = count_tokens(engine, prompts[case], case[1])
    for case in cases:
        with start_trace_engine(model, is_stock=False) as engine:
            engine.store(texts[case].stored)
            assert engine.llm.reset_prefix_cache()
            blended[case] = count_tokens(engine, prompts[case], case[1])
    return {case: (stock[case], blended[case]) for case in cases}
