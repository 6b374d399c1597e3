"""One table of model families and engine features, each compared with stock vLLM's own prefill."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from kvblend.config import Settings
from tests.connectors.vllm.helpers import make_pipeline_arguments
from tests.utils import drafters
from tests.utils.engines import IS_NATIVE, assert_same_output, start_offline_engine
from tests.utils.families import FAMILIES
from tests.utils.lora import bind_lora, save_lora
from tests.utils.models import ARCHITECTURES, random_token_ids, save_tiny_model
from tests.utils.wait import wait_until

pytestmark = pytest.mark.vllm

DOCUMENTS = [random_token_ids(150, seed) for seed in range(4)]
ORDERS = [(2, 0, 3, 1), (3, 2, 1, 0), (1, 3, 0, 2)]
RATIOS = (0, 0.5, 1)


@dataclass(frozen=True)
class Case:
    family: str
    # The environments in which `make test` runs it. `make test-matrix` runs it in the others.
    default_environments: tuple[str, ...] = ()
    # From a scratch directory and the model's path to further arguments of the engine.
    make_arguments: Callable[..., dict] = lambda directory, model: {}
    environments: tuple[str, ...] = ("official", "native")
    has_adapter: bool = False  # every request uses a LoRA adapter


def _add_arguments(**arguments):
    return lambda directory, model: arguments


def _add_drafter(create_config, **arguments):
    return lambda directory, model: {
        "speculative_config": create_config(model, directory / "draft"),
        **arguments,
    }


OFFICIAL, NATIVE = ("official",), ("native",)
CASES = {name: Case(name) for name in (*ARCHITECTURES, *FAMILIES)} | {
    "mistral": Case("mistral", OFFICIAL),
    "gemma3": Case("gemma3", NATIVE),
    "gemma4": Case("gemma4", OFFICIAL),
    "gpt_oss": Case("gpt_oss", NATIVE),
    "llama4": Case("llama4", OFFICIAL),
    "qwen3_vl": Case("qwen3_vl", NATIVE),
    "qwen3_5": Case("qwen3_5", OFFICIAL),
    "nemotron_h": Case("nemotron_h", NATIVE),
    "deepseek_v3": Case("deepseek_v3", NATIVE),
    # With any connector, vLLM 0.32 runs the image processor, which needs Gemma's own tokenizer.
    "gemma3_vl": Case("gemma3_vl", environments=OFFICIAL),
    # In the native build's bfloat16, rounding exchanges this model's two most likely tokens.
    "qwen3_5_moe": Case("qwen3_5_moe", environments=OFFICIAL),
    "qwen3_vl with images enabled": Case("qwen3_vl", (), _add_arguments(language_model_only=False)),
    # vLLM 0.32 itself does not start in this configuration.
    "gemma4 without the hybrid manager": Case(
        "gemma4", (), _add_arguments(disable_hybrid_kv_cache_manager=True), OFFICIAL
    ),
    "qwen3_next in short steps": Case(
        "qwen3_next", (), _add_arguments(max_num_batched_tokens=150, max_num_seqs=4), OFFICIAL
    ),
    "LoRA, base model": Case("llama", (), _add_arguments(enable_lora=True)),
    "LoRA, adapter": Case("llama", (), _add_arguments(enable_lora=True), has_adapter=True),
    # The CPU model runner of vLLM 0.36 has no speculative decoding.
    "n-gram": Case("llama", (), _add_drafter(drafters.get_ngram_config), NATIVE),
    "suffix": Case("llama", (), _add_drafter(drafters.get_suffix_config), NATIVE),
    "draft model": Case("llama", (), _add_drafter(drafters.save_draft_model), NATIVE),
    "EAGLE": Case("llama", (), _add_drafter(drafters.save_eagle), NATIVE),
    "EAGLE-3": Case("llama", (), _add_drafter(drafters.save_eagle3), NATIVE),
    # With prefix caching, speculation on a hybrid needs Triton.
    "MTP": Case(
        "qwen3_5", (), _add_drafter(drafters.save_qwen_mtp, enable_prefix_caching=False), NATIVE
    ),
    "MTP with MLA": Case("deepseek_v3", (), _add_drafter(drafters.save_deepseek_mtp), NATIVE),
    "pipeline parallel": Case("llama", (), _add_arguments(**make_pipeline_arguments(2)), NATIVE),
}
_TENSOR_PARALLEL = _add_arguments(tensor_parallel_size=2, distributed_executor_backend="mp")
for _name in ("gemma4", "gpt_oss", "qwen3_next", "nemotron_h", "deepseek_v3"):
    CASES[f"{_name}, compiled"] = Case(_name, (), _add_arguments(enforce_eager=False), NATIVE)
    CASES[f"{_name}, tensor parallel"] = Case(_name, (), _TENSOR_PARALLEL, NATIVE)


def list_parameters():
    environment = "native" if IS_NATIVE else "official"
    for name, case in CASES.items():
        if environment in case.environments:
            marks = () if environment in case.default_environments else pytest.mark.matrix
            yield pytest.param(case, id=name, marks=marks)


def make_prompt(index, documents=None):
    first, *others = documents or (DOCUMENTS[number] for number in ORDERS[index])
    body = [token for document in others for token in document]
    gaps = [random_token_ids(size, 10 * index + size) for size in (9, 3, 12)]
    return gaps[0] + first + gaps[1] + body + gaps[2]


def get_first_distribution(engine, prompt, **options):
    """The logprobs of the first token: [vocab_size]."""
    sampling = {"logprobs": -1, "flat_logprobs": True, "detokenize": False}
    prompt, params = engine.make_request(prompt, max_tokens=1, sampling=sampling, **options)
    logprobs = engine.llm.generate([prompt], [params], use_tqdm=False)[0].outputs[0].logprobs
    # The first entry repeats the sampled token.
    return torch.tensor(logprobs.logprobs[1:]).double()[
        torch.tensor(logprobs.token_ids[1:]).argsort()
    ]


def run_first_engine(engine):
    """Blends precede the exact requests, which would otherwise leave nothing to blend."""
    prompts = [make_prompt(index) for index in range(len(ORDERS))]
    engine.store(DOCUMENTS)
    results = SimpleNamespace(divergences=[0] * len(RATIOS))
    results.recomputed = engine.generate(prompts[0], recompute_ratio=1)
    results.blended = engine.generate(prompts[0], recompute_ratio=0.3)
    results.exact_after_blend = engine.generate(prompts[0], enabled=False)
    # It shares more than a block with the exact request, which is in the prefix cache. The
    # preset keeps it from continuing an earlier blend instead.
    continued = make_prompt(1, [prompts[0], DOCUMENTS[1], DOCUMENTS[0]])[9:]
    results.after_prefix_hit = engine.generate(continued, recompute_ratio=1, quality="high")
    results.exact_continued = engine.generate(continued, enabled=False)
    assert engine.llm.reset_prefix_cache()
    for prompt in prompts:
        blended = [get_first_distribution(engine, prompt, recompute_ratio=r) for r in RATIOS]
        exact = get_first_distribution(engine, prompt, enabled=False)
        for index, logprobs in enumerate(blended):
            results.divergences[index] += float((exact.exp() * (exact - logprobs)).sum())
    results.num_used_blocks = engine.num_used_blocks
    return results


def run_restarted_engine(engine, results):
    def blend():
        assert engine.llm.reset_prefix_cache()
        results.restarted = engine.generate(make_prompt(0), recompute_ratio=0.3)
        return results.restarted.usage["matched_tokens"] == results.blended.usage["matched_tokens"]

    # The first request of a new engine, and so stock's result.
    results.stock = engine.generate(make_prompt(0), enabled=False)
    wait_until(blend)


@pytest.fixture(scope="module", params=list(list_parameters()))
def results(request, tmp_path_factory):
    case, directory = request.param, tmp_path_factory.mktemp("case")
    if family := FAMILIES.get(case.family):
        model = family.save(directory / "model")
    else:
        model = save_tiny_model(directory / "model", *ARCHITECTURES[case.family], layers=4)
    arguments = (family.engine_arguments if family else {}) | case.make_arguments(directory, model)
    arguments |= {"max_logprobs": -1}
    settings = {"disk_path": str(directory / "chunks"), "codec": Settings().codec}
    lora_request = None
    if case.has_adapter:
        from vllm.lora.request import LoRARequest

        lora_request = LoRARequest("adapter", 1, save_lora(directory / "adapter", model, seed=1))
    # A tested version would start with a warning if its attention could not be called.
    with patch("kvblend_vllm.worker.self_check.is_tested_version", lambda: False):
        with start_offline_engine(model, settings, **arguments) as engine:
            results = run_first_engine(bind_lora(engine, lora_request))
        with start_offline_engine(model, settings, **arguments) as engine:
            run_restarted_engine(bind_lora(engine, lora_request), results)
            config = engine.llm.llm_engine.vllm_config
    results.is_float32 = config.model_config.dtype == torch.float32
    results.is_hybrid = config.model_config.is_hybrid
    results.has_prefix_cache = config.cache_config.enable_prefix_caching
    return results


def assert_same_logprobs(results, actual, expected):
    """In bfloat16, two orders of rounding can select different tokens after the first."""
    num_tokens, tolerance = (None, 2e-3) if results.is_float32 else (1, 0.1)
    assert actual.token_ids[:num_tokens] == expected.token_ids[:num_tokens]
    assert actual.logprobs[:num_tokens] == pytest.approx(
        expected.logprobs[:num_tokens], abs=tolerance
    )


def test_stored_passages_hit_in_shuffled_order(results):
    usage = results.blended.usage
    assert usage["matched_tokens"] > 0.9 * sum(map(len, DOCUMENTS))
    # Recurrent layers recompute two of the four segments, and one that has a checkpoint.
    ratio = round(usage["recomputed_tokens"] / usage["matched_tokens"], 2)
    assert ratio in ((0.5, 0.75) if results.is_hybrid else (0.3,))
    assert results.num_used_blocks == 0


def test_ratio_1_equals_stock(results):
    usage = results.recomputed.usage
    assert usage["recomputed_tokens"] == usage["matched_tokens"] > 0
    assert_same_logprobs(results, results.recomputed, results.stock)


def test_ratio_1_equals_stock_after_a_prefix_hit(results):
    num_matched_tokens = results.after_prefix_hit.usage["matched_tokens"]
    assert num_matched_tokens > 250
    assert (num_matched_tokens < 600) == results.has_prefix_cache
    assert_same_logprobs(results, results.after_prefix_hit, results.exact_continued)


def test_kl_divergence_falls_as_the_ratio_rises(results):
    assert all(first > second for first, second in pairwise(results.divergences))
    assert results.divergences[-1] < (1e-5 if results.is_float32 else results.divergences[0] / 10)


def test_an_exact_request_after_a_blend_equals_stock(results):
    assert results.blended.logprobs != pytest.approx(results.stock.logprobs, abs=2e-3)
    assert_same_logprobs(results, results.exact_after_blend, results.stock)


def test_chunks_survive_a_restart_through_the_disk_tier(results):
    assert_same_logprobs(results, results.restarted, results.blended)


@pytest.mark.matrix
def test_a_request_with_an_image_is_exact_beside_a_blend(tmp_path):
    from PIL import Image

    family = FAMILIES["qwen3_vl"]
    arguments = family.engine_arguments | {"language_model_only": False}
    with start_offline_engine(family.save(tmp_path), **arguments) as engine:
        engine.store(DOCUMENTS)
        image_ids = engine.llm.get_tokenizer().encode("<|vision_start|><|image_pad|><|vision_end|>")
        prompt, params = engine.make_request(image_ids + make_prompt(0), recompute_ratio=0)
        prompt["multi_modal_data"] = {"image": Image.linear_gradient("L").resize((64, 64))}
        text_request = engine.make_request(make_prompt(1), recompute_ratio=1)
        replies = engine.generate_batch([(prompt, params), text_request])
        assert engine.llm.reset_prefix_cache()
        expected = [
            *engine.generate_batch([(prompt, params)]),
            engine.generate(make_prompt(1), enabled=False),
        ]
    assert replies[0].usage["reason"] == "not_plain_text"
    assert replies[1].usage["matched_tokens"] > 500
    for reply, exact in zip(replies, expected, strict=True):
        assert_same_output(reply, exact)
