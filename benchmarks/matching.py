"""Time the host work per prompt: matching, learning and selecting the tokens to recompute.

python benchmarks/matching.py [CASES.jsonl] [--tokenizer NAME]
"""

import argparse
import re
import sysconfig
import time
from pathlib import Path
from statistics import median

import numpy as np

from kvblend.bench.cases import read_cases
from kvblend.blend.selectors.quotes import add_quote_scores, score_quotes
from kvblend.blend.state import BlendState
from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.config import Options
from kvblend.matching.index import ChunkIndex, Hit
from kvblend.matching.learner import Learner
from kvblend.matching.similarity import find_same_template_hits
from kvblend.planning.budget import estimate_num_recompute_tokens, get_num_recompute_tokens
from kvblend.planning.plan import make_plan
from kvblend.planning.planner import filter_reusable_hits

NUM_CHUNKS, CHUNK_TOKENS, PROMPT_TOKENS, NUM_ROUNDS = 100_000, 200, 2**17, 15
REQUEST_LENGTHS, NUM_REQUEST_ROUNDS = (4000, 16_000, 64_000), 200
DOCUMENT_TOKENS, SYSTEM_TOKENS, QUESTION_TOKENS, SEPARATOR = 500, 40, 32, [198, 198]
LOOK_ALIKE_LENGTHS, LOOK_ALIKE_DOCUMENT_TOKENS = (16_000, 128_000, 1_000_000), (500, 125, 32)
STEPS = (
    "Convert the token ids to an array",
    "Match and plan",
    "Look-alike test",
    "Learn",
    "Estimate staleness, and score quotes",
    "Select the tokens to recompute",
)
rng = np.random.default_rng(0)


def random_token_ids(num_tokens):
    return rng.integers(50_000, size=num_tokens, dtype=np.int32)


def report_median_time(label, action, make_input):
    """Each round has a new input, so that table lookups miss the CPU cache as in production."""
    times = []
    for _ in range(NUM_ROUNDS):
        argument = make_input()
        start_time = time.perf_counter()
        action(argument)
        times.append(time.perf_counter() - start_time)
    print(f"{label:<52}{1000 * median(times):9.2f} ms")


def read_corpus(path, tokenizer_name):
    """The token ids of all distinct passages, and those of each question."""
    from transformers import AutoTokenizer

    tokenizer, cases = AutoTokenizer.from_pretrained(tokenizer_name), read_cases(path)

    def encode(texts):
        return tokenizer(list(texts), add_special_tokens=False)["input_ids"]

    passages = dict.fromkeys(f"{passage}\n\n" for case in cases for passage in case.passages)
    return as_token_ids(np.concatenate(encode(passages))), encode(case.question for case in cases)


def generate_corpus():
    """Like `read_corpus`, with token frequencies that follow Zipf's law."""
    weights = 1 / np.arange(3, 50_003)
    token_ids = as_token_ids(rng.choice(len(weights), 100_000, p=weights / weights.sum()))
    return token_ids, rng.permutation(token_ids).reshape(-1, QUESTION_TOKENS).tolist()


def time_request(token_ids, tenant, index, learner):
    """The seconds that each of `STEPS` takes."""
    options = Options(quality="balanced")
    attention_scores = rng.random(len(token_ids), np.float32) ** 8
    attention_scores /= attention_scores.sum()
    times = [time.perf_counter()]
    prompt = as_token_ids(token_ids)
    times.append(time.perf_counter())
    hits = index.find_hits("m", tenant, prompt)
    plan = make_plan(prompt, hits)
    times.append(time.perf_counter())
    filter_reusable_hits(prompt, hits, options)
    times.append(time.perf_counter())
    learner.observe_prompt(tenant, prompt, hits)
    times.append(time.perf_counter())
    state = BlendState(None, None, plan, plan.hits, 0)
    num_recompute_tokens = estimate_num_recompute_tokens(plan.num_matched_tokens, options)
    scores = attention_scores[: plan.end] * state.staleness
    scores = add_quote_scores(state, scores, score_quotes(state), num_recompute_tokens)
    times.append(time.perf_counter())
    num_recompute_tokens = get_num_recompute_tokens(scores[state.stored_mask], options, 1)
    state.build_forward_request(
        state.select_top_k(scores, num_recompute_tokens) | state.uncomputed_mask
    )
    times.append(time.perf_counter())
    return np.diff(times)


def time_requests(corpus, questions, num_tokens, is_first_use):
    """Seconds, [num_rounds, num_steps]. With `is_first_use`, each request has a new tenant."""
    documents = corpus[: len(corpus) - len(corpus) % DOCUMENT_TOKENS].reshape(-1, DOCUMENT_TOKENS)
    index, learner, system_token_ids = (
        ChunkIndex(),
        Learner(4096),
        random_token_ids(SYSTEM_TOKENS).tolist(),
    )
    rows = []
    for round_index in range(NUM_REQUEST_ROUNDS):
        tenant = f"{num_tokens} {round_index}" if is_first_use else "t"
        token_ids = list(system_token_ids)
        for document in rng.permutation(documents)[: num_tokens // DOCUMENT_TOKENS]:
            index.add(ChunkInfo("m", tenant, "d", document.tobytes()))
            token_ids += document.tolist() + SEPARATOR
        token_ids += np.resize(questions[round_index % len(questions)], QUESTION_TOKENS).tolist()
        rows.append(time_request(token_ids, tenant, index, learner))
    return np.array(rows)


def report_requests(corpus, questions):
    lengths = [length for length in REQUEST_LENGTHS if length <= len(corpus)]

    def print_row(label, cells):
        print(f"{label:<46}" + "".join(f"{cell:>12}" for cell in cells))

    def print_times(label, seconds):
        print_row(label, [f"{1000 * value:.2f} ms" for value in seconds])

    print_row(f"Request, by tokens (the corpus has {len(corpus):,})", lengths)
    tables = [time_requests(corpus, questions, length, False) for length in lengths]
    for step, label in enumerate(STEPS):
        print_times(label, [np.median(table[:, step]) for table in tables])
    print_times("Total", [np.median(table.sum(axis=1)) for table in tables])
    print_times("Total, fastest request", [table.sum(axis=1).min() for table in tables])
    tables = [time_requests(corpus, questions, length, True) for length in lengths]
    print_times(
        "Total, first use of every chunk", [np.median(table.sum(axis=1)) for table in tables]
    )


def read_source_code(num_tokens):
    """Python's standard library, with one token id for each word, indent and other character."""
    vocabulary, token_ids = {}, []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        words = re.findall(r" ?\w+|\n *| ?\S", path.read_text(errors="replace"))
        token_ids += [vocabulary.setdefault(word, len(vocabulary)) for word in words]
    return extend_corpus(as_token_ids(token_ids), num_tokens)


def extend_corpus(corpus, num_tokens):
    """Each repetition of `corpus` has its own token ids, so that it is not a copy."""
    repetitions = np.arange(num_tokens, dtype=np.int32) // len(corpus)
    return np.resize(corpus, num_tokens) + repetitions * (corpus.max() + 1)


def generate_templated_documents(corpus, template_tokens, shape):
    """[num_documents, document_tokens]: a repeated template, with 3 random tokens in every 10."""
    template = np.resize(corpus[:template_tokens], shape[1])
    return np.where(np.arange(shape[1]) % 10 < 7, template, rng.choice(corpus, shape))


def time_look_alike_test(documents, num_tokens):
    """CPU seconds, [2]: the median for a first use of every chunk, and for a later one."""
    document_tokens = documents.shape[1]
    starts = np.arange(num_tokens // document_tokens) * (document_tokens + len(SEPARATOR))
    separators = np.tile(as_token_ids(SEPARATOR), (len(starts), 1))
    rows = []
    for _ in range(max(3, 500_000 // num_tokens)):
        info = ChunkInfo("m", rng.bytes(8).hex(), "d", b"")
        hits = [Hit(info, start, start + document_tokens) for start in starts.tolist()]
        selected = documents[rng.permutation(len(documents))[: len(hits)]]
        rows.append([])
        for _ in range(2):
            body = np.hstack([rng.permutation(selected), separators])
            prompt = np.append(body, rng.choice(selected[0], QUESTION_TOKENS))
            start_time = time.process_time()
            find_same_template_hits(prompt, hits)
            rows[-1].append(time.process_time() - start_time)
    return np.median(rows, axis=0)


def report_look_alike_test(corpus):
    max_tokens = max(LOOK_ALIKE_LENGTHS)
    prose, source_code = extend_corpus(corpus, max_tokens), read_source_code(max_tokens)
    print("Look-alike test, ms per 16k tokens (first use in parentheses)")
    print(f"{'Tokens':<36}" + "".join(f"{length:>16,}" for length in LOOK_ALIKE_LENGTHS))
    for document_tokens in LOOK_ALIKE_DOCUMENT_TOKENS:
        shape = max_tokens // document_tokens, document_tokens
        documents_by_kind = {
            "Prose": prose.reshape(shape),
            "Lists": generate_templated_documents(corpus, 5, shape),
            "Templated text": generate_templated_documents(corpus, document_tokens, shape),
            "Source code": source_code.reshape(shape),
        }
        for kind, documents in documents_by_kind.items():
            cells = []
            for length in LOOK_ALIKE_LENGTHS:
                first, later = 1000 * time_look_alike_test(documents, length) * 16_000 / length
                cells.append(f"{later:.2f} ({first:.2f})".rjust(16))
            print(f"{f'{kind}, {document_tokens} per chunk':<36}" + "".join(cells))


def report_large_index():
    chunks = [
        ChunkInfo("m", "t", "d", random_token_ids(CHUNK_TOKENS).tobytes())
        for _ in range(NUM_CHUNKS)
    ]
    index, learner = ChunkIndex(), Learner(4096)
    start_time = time.perf_counter()
    for chunk in chunks:
        index.add(chunk)
    print(
        f"{f'Index {NUM_CHUNKS:,} chunks':<52}{1000 * (time.perf_counter() - start_time):9.2f} ms"
    )

    def make_shuffled_prompt(num_prefix_tokens=CHUNK_TOKENS, num_chunks=NUM_CHUNKS):
        chunk_indices = rng.permutation(num_chunks)[: PROMPT_TOKENS // num_prefix_tokens + 1]
        return np.concatenate(
            [chunks[chunk_index].token_ids[:num_prefix_tokens] for chunk_index in chunk_indices]
        )[:PROMPT_TOKENS]

    def find_hits(prompt):
        return index.find_hits("m", "t", prompt)

    def observe_prompt(prompt):
        return learner.observe_prompt("t", prompt, [])

    def make_constant_prompt():
        return np.full(PROMPT_TOKENS, 7, np.int32)

    report_median_time(
        "Baseline: convert 128k token ids to an array",
        as_token_ids,
        lambda: random_token_ids(PROMPT_TOKENS).tolist(),
    )
    report_median_time(
        "Match 128k tokens, all misses", find_hits, lambda: random_token_ids(PROMPT_TOKENS)
    )
    report_median_time("Match 128k tokens, all whole hits", find_hits, make_shuffled_prompt)
    report_median_time(
        "Match 128k tokens, all partial hits",
        find_hits,
        lambda: make_shuffled_prompt(num_prefix_tokens=150),
    )
    index.add(ChunkInfo("m", "t", "d", make_constant_prompt()[:CHUNK_TOKENS].tobytes()))
    report_median_time("Match 128k identical tokens, all hits", find_hits, make_constant_prompt)
    report_median_time(
        "Learn from 128k tokens, all new", observe_prompt, lambda: random_token_ids(PROMPT_TOKENS)
    )
    report_median_time(
        "Learn from 1,000 tokens, all new", observe_prompt, lambda: random_token_ids(1000)
    )
    report_median_time(
        "Learn from 128k tokens, all recurring",
        observe_prompt,
        lambda: make_shuffled_prompt(num_chunks=700),
    )
    report_median_time("Learn from 128k identical tokens", observe_prompt, make_constant_prompt)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="?", type=Path, help="real text, as for `kvblend bench`")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    corpus, questions = read_corpus(args.cases, args.tokenizer) if args.cases else generate_corpus()
    report_requests(corpus, questions)
    print()
    report_look_alike_test(corpus)
    print()
    report_large_index()


if __name__ == "__main__":
    main()
