"""Blends in an engine with speculative decoding, against the same engine without it."""

from functools import cache, partial
from itertools import takewhile
from operator import eq
from unittest.mock import patch

import pytest
import torch

from kvblend.chunk import ChunkInfo, as_token_ids
from kvblend.config import Options
from kvblend.matching.index import Hit
from kvblend.matching.namespace import get_preamble_token_ids
from kvblend.planning.plan import make_plan
from kvblend_vllm.compat.layers import get_cache_tensor
from kvblend_vllm.identity import compute_model_fingerprints
from kvblend_vllm.worker.timings import TimingQueue
from tests.connectors.vllm.helpers import (
    BLOCK_SIZE,
    RATIO,
    A,
    B,
    C,
    get_worker,
    make_block_pool,
    make_isolation,
    make_prompt,
)
from tests.utils import drafters, engines
from tests.utils.engines import LINEAR_COST, start_offline_engine
from tests.utils.families import FAMILIES, Family
from tests.utils.models import ARCHITECTURES, random_token_ids, save_tiny_model

# Its length is a multiple of the block size.
PROMPT = make_prompt(C, A, B, random_token_ids(20, 9))
OUTPUT = {"max_tokens": 12}
TAKE_COMPLETE_TIMINGS = TimingQueue.take_complete  # `LINEAR_COST` disables it
_GLM4_MOE = {
    "head_dim": 32,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
}
TARGET_FAMILIES = FAMILIES | {"glm4_moe": Family("glm4_moe", _GLM4_MOE)}


def parametrize_drafters(*cases):
    """Each case is a target, a function that saves its drafter, and any marks."""
    params = [
        pytest.param((target, save), marks=marks, id=f"{target}-{save.__name__.split('_', 1)[1]}")
        for target, save, *marks in cases
    ]
    return pytest.mark.parametrize("case", params, indirect=True, scope="class")


@pytest.fixture(scope="module")
def load_target(tmp_path_factory):
    """Returns a target's directory, its engine arguments, and its replies without speculation."""

    @cache
    def load(name):
        directory, family = tmp_path_factory.mktemp(name), TARGET_FAMILIES.get(name)
        if family:
            model = family.save(directory)
        else:
            model = save_tiny_model(directory, *ARCHITECTURES[name], layers=4)
        arguments = {"kv_cache_memory_bytes": 2**26} | (family.engine_arguments if family else {})
        # With speculation, the native build needs Triton to cache a recurrent state.
        if name.startswith("qwen3_"):
            arguments["enable_prefix_caching"] = False
        with start_offline_engine(model, None, LINEAR_COST, **arguments) as engine:
            engine.store([A, B, C])
            replies = {
                "blend": (blended := generate_uncached(engine, **RATIO)),
                "follow_up": generate_follow_up(engine, blended),
                "recomputed": generate_uncached(engine, recompute_ratio=1),
                "exact": generate_uncached(engine, enabled=False),
            }
        return model, arguments, replies

    return load


@pytest.fixture(scope="class")
def case(request, load_target, tmp_path_factory):
    name, save_drafter = request.param
    model, arguments, replies = load_target(name)
    config = save_drafter(model, tmp_path_factory.mktemp("drafter"))
    # All drafters share a disk tier, where none may hit another's chunks.
    settings = {"disk_path": str(tmp_path_factory.getbasetemp() / "speculation")}
    with start_offline_engine(
        model, settings, LINEAR_COST, speculative_config=config, **arguments
    ) as engine:
        engine.store([A, B, C])
        yield engine, replies


def generate_uncached(engine, prompt=PROMPT, **options):
    assert engine.llm.reset_prefix_cache()
    return engine.generate(prompt, **OUTPUT | options)


def generate_follow_up(engine, reply):
    return engine.generate(PROMPT + reply.token_ids[:4], max_tokens=1, **RATIO)


def assert_same_output(engine, actual, expected):
    if engine.llm.llm_engine.model_config.dtype == torch.float32:
        engines.assert_same_output(actual, expected)
        return
    # In bfloat16, rounding can swap two tokens of nearly equal probability.
    num_equal = sum(takewhile(bool, map(eq, actual.token_ids, expected.token_ids, strict=True)))
    assert num_equal >= 4
    assert actual.logprobs[:num_equal] == pytest.approx(expected.logprobs[:num_equal], abs=0.1)


@torch.inference_mode()
def fill_caches(layers, value):
    for layer in layers:
        layer.kv_cache.fill_(value)


def get_block_ids(engine, prompt, **options):
    """Generate one token. Returns the block tables, whose KV stays until the next request."""
    scheduler, tables = engine.scheduler, []
    free_blocks = scheduler._free_blocks

    def record_tables(request):
        tables.append(scheduler.kv_cache_manager.get_block_ids(request.request_id))
        free_blocks(request)

    with patch.object(scheduler, "_free_blocks", record_tables):
        reply = generate_uncached(engine, prompt, max_tokens=1, **options)
    assert bool(reply.usage["matched_tokens"]) == options.get("enabled", True)
    return tables[0]


def get_draft_kv_errors(engine, prompt, **options):
    """For each position, the error of a blend's draft KV, as a multiple of the tolerance."""
    vllm_engine, end = get_worker()._engine, len(prompt) - 1
    if not vllm_engine.layout.num_draft_layers:
        pytest.skip("chunks have no draft KV")
    group, cache = vllm_engine.layout.groups[-1], get_worker()._kv_cache.groups[-1]

    def read_kv(**options):
        block_ids = get_block_ids(engine, prompt, **options)[group.kv_cache_group_id]
        with torch.inference_mode(), cache.open(block_ids, end, end) as pages:
            kv = pages.copy_to(0, torch.empty(group.get_kv_shape(end)))
        return kv.movedim(3, 0).flatten(1)

    actual, expected = read_kv(**options), read_kv(enabled=False)
    tolerance = 1e-3 if vllm_engine.dtype == torch.float32 else 0.3
    return (actual - expected).norm(dim=1) / expected.norm(dim=1) / tolerance


MATRIX = pytest.mark.matrix


@pytest.mark.vllm
@pytest.mark.native  # the official build's CPU runner has no speculative decoding
@parametrize_drafters(
    ("llama", drafters.get_ngram_config, MATRIX),
    ("llama", drafters.get_suffix_config, MATRIX),
    ("llama", drafters.save_eagle3),
    ("llama", drafters.save_draft_model),
    ("llama", drafters.save_short_draft_model),
    ("llama", drafters.save_eagle, MATRIX),
    ("gemma3", drafters.get_ngram_config, MATRIX),
    ("deepseek_v3", drafters.save_deepseek_mtp, MATRIX),
    ("glm4_moe_lite", drafters.save_deepseek_mtp, MATRIX),
    ("glm4_moe", drafters.save_deepseek_mtp, MATRIX),
    # Not n-gram on these: in vLLM 0.32 it changes their output even without a connector.
    ("qwen3_next", drafters.save_qwen_mtp, MATRIX),
    ("qwen3_5", drafters.save_qwen_mtp, MATRIX),
)
class TestSpeculation:
    def test_a_blend_equals_the_blend_without_speculation(self, case):
        engine, expected = case
        with drafters.record_drafts(engine) as counts:
            blended = generate_uncached(engine, **RATIO)
        assert counts["draft_tokens"] > 0
        assert blended.usage["matched_tokens"] == expected["blend"].usage["matched_tokens"] > 300
        assert_same_output(engine, blended, expected["blend"])
        assert blended.logprobs != pytest.approx(expected["exact"].logprobs, abs=0.01)

    def test_full_recompute_equals_prefill(self, case):
        engine, expected = case
        recomputed = generate_uncached(engine, recompute_ratio=1)
        assert recomputed.usage["recomputed_tokens"] > 300
        assert_same_output(engine, recomputed, expected["recomputed"])
        if engine.llm.llm_engine.model_config.dtype == torch.float32:
            assert_same_output(engine, recomputed, expected["exact"])

    def test_an_exact_request_after_a_blend_equals_prefill(self, case):
        engine, expected = case
        generate_uncached(engine, **RATIO)
        assert_same_output(
            engine, engine.generate(PROMPT, enabled=False, **OUTPUT), expected["exact"]
        )

    def test_a_follow_up_turn_reuses_the_blended_blocks(self, case):
        engine, expected = case
        if not engine.llm.llm_engine.vllm_config.cache_config.enable_prefix_caching:
            pytest.skip("prefix caching is off")
        usage = generate_follow_up(engine, generate_uncached(engine, **RATIO)).usage
        assert usage["matched_tokens"] > 300
        # With EAGLE, vLLM may drop the last block of a prefix-cache hit, which is blended again.
        limit = expected["follow_up"].usage["recomputed_tokens"] + 128 * RATIO["recompute_ratio"]
        assert usage["recomputed_tokens"] <= limit

    def test_a_blend_beside_a_decoding_request_changes_neither(self, case):
        engine, expected = case
        assert engine.llm.reset_prefix_cache()
        exact, blended = engine.generate_batch(
            [
                engine.make_request(PROMPT, salt="other", enabled=False, **OUTPUT),
                engine.make_request(PROMPT, **RATIO, **OUTPUT),
            ]
        )
        assert_same_output(engine, exact, expected["exact"])
        assert_same_output(engine, blended, expected["blend"])

    def test_the_drafter_reads_no_stale_blocks(self, case):
        engine, _ = case
        vllm_engine = get_worker()._engine
        stored_layers = vllm_engine.attention_layers[vllm_engine.layout.num_target_layers :]
        if not (layers := vllm_engine.zeroed_draft_layers + stored_layers):
            pytest.skip("the method has no KV")
        try:
            fill_caches(layers, torch.nan)
            block_ids = get_block_ids(engine, PROMPT, **RATIO)
            for layer in layers:
                group_id = vllm_engine.kv_cache_group_ids[layer.layer_name]
                size = get_worker()._kv_cache.block_sizes[group_id]
                tensor = get_cache_tensor(layer)
                blocks = tensor.unflatten(0, (-1, size // tensor.shape[2]))
                assert not blocks[block_ids[group_id][: (len(PROMPT) - 1) // size]].isnan().any()
        finally:
            fill_caches(layers, 0)

    def test_full_recompute_gives_the_draft_kv_of_prefill(self, case):
        assert get_draft_kv_errors(case[0], PROMPT, recompute_ratio=1).max() < 1

    def test_stored_draft_kv_is_that_of_prefill_after_the_preamble(self, case):
        engine, _ = case
        preamble = get_preamble_token_ids("passage", engine.llm.get_tokenizer()).tolist()
        head = preamble + A[1:]  # the chunk omits the first word
        errors = get_draft_kv_errors(engine, head + random_token_ids(40, 9), recompute_ratio=0)
        # The token after a chunk is unknown when it is encoded.
        inexact_positions = set((~errors.lt(1)).nonzero().flatten().tolist())
        assert inexact_positions <= {len(head) - 1}

    def test_only_a_drafter_with_stored_kv_changes_the_fingerprint(self, case):
        engine, _ = case
        config = engine.llm.llm_engine.vllm_config
        with patch.object(config, "speculative_config", None):
            target_fingerprints = set(compute_model_fingerprints(config))
        is_shared = bool(target_fingerprints & set(compute_model_fingerprints(config)))
        assert is_shared == (not get_worker()._engine.layout.num_draft_layers)

    def test_lost_speculation_is_charged_by_the_measured_decode_step(self, case):
        """With the default preset, and decode steps that each take as long as 500 tokens."""
        engine, _ = case
        vllm_engine = get_worker()._engine
        if vllm_engine.needs_calibration:
            pytest.skip("presets are not used before calibration")

        def get_reason(seed, max_tokens):
            prompt = make_prompt(C, A, B, seed=seed)
            return generate_uncached(engine, prompt, max_tokens=max_tokens).usage.get("reason")

        assert get_reason(1, max_tokens=8) is None
        with (
            patch.object(TimingQueue, "take_complete", TAKE_COMPLETE_TIMINGS),
            patch("kvblend.device.Interval.seconds", 500),
        ):
            get_worker()._timings = TimingQueue()
            engine.generate(A[:5], max_tokens=12, enabled=False)
        expected = "not_faster" if vllm_engine.zeroed_draft_layers else None
        assert get_reason(2, max_tokens=8) == expected
        assert get_reason(3, max_tokens=1) is None


def make_lagging_request(token_ids, num_lookahead_tokens):
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    init_none_hash(sha256)
    hasher = get_request_block_hasher(BLOCK_SIZE, sha256, num_lookahead_tokens)
    return Request("request", list(token_ids), SamplingParams(), None, block_hasher=hasher)


@pytest.mark.official
@pytest.mark.parametrize("num_lookahead_tokens", [1, 3])
@pytest.mark.parametrize("num_tokens", [6 * BLOCK_SIZE, 6 * BLOCK_SIZE + 1, 6 * BLOCK_SIZE + 2])
@pytest.mark.parametrize("hit_start", [2 * BLOCK_SIZE + 3, 5 * BLOCK_SIZE + 1])
def test_lagging_hashes_isolate_a_blend_and_continue_it(
    hit_start, num_tokens, num_lookahead_tokens
):
    make_request = partial(make_lagging_request, num_lookahead_tokens=num_lookahead_tokens)
    block_pool, options = make_block_pool(100), Options()
    isolation, prompt, output = make_isolation(block_pool, BLOCK_SIZE), A[:num_tokens], B[:40]
    blended = make_request(prompt)
    chain = isolation.create_chain(blended, as_token_ids(prompt))
    hit = Hit(ChunkInfo("model", "tenant", "document", b""), hit_start, num_tokens - 4)
    isolation.add_blend(blended, chain, make_plan(as_token_ids(prompt), [hit]), options)
    isolation.salt_block_hashes()
    chain.is_loading = False
    blended.append_output_token_ids(output)
    blocks = block_pool.get_new_blocks(len(blended.block_hashes))
    block_pool.cache_full_blocks(blended, blocks, 0, len(blocks), BLOCK_SIZE, 0)

    def list_cached(request):
        return [bool(block_pool.get_cached_block(each, [0])) for each in request.block_hashes]

    def find_previous_turn(token_ids):
        hashes = make_request(token_ids).block_hashes
        return isolation.find_previous_turn(hashes, as_token_ids(token_ids), options)

    follow_up = make_request(prompt + output)
    assert list_cached(follow_up)[0]
    assert not any(list_cached(follow_up)[hit_start // BLOCK_SIZE :])
    assert find_previous_turn(prompt[:-1] + output) is None
    assert find_previous_turn(prompt) is find_previous_turn(prompt + output) is chain
    continued = isolation.create_chain(follow_up, as_token_ids(prompt + output))
    isolation.inherit_salts(follow_up, continued, chain)
    assert all(list_cached(follow_up))
