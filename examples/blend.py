"""Answer questions about a small corpus, with full prefill and with blending.

python examples/blend.py [--model MODEL]
"""

import argparse
import os
import random
import time
from pathlib import Path

os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # read when vLLM is imported

import torch
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Model-written pages about an imaginary island, and a question that each answers.
CORPUS = {
    path.stem: path.read_text("utf-8") for path in Path(__file__).with_name("corpus").glob("*.md")
}
QUESTIONS = {
    "ferry": "What is the name of the ferry?",
    "lighthouse": "How tall is the tower of the lighthouse?",
    "festival": "In which month is the Lantern Festival held?",
    "castle": "What is Dunmarrow Castle built of?",
}


def start_engine(model):
    # On a CPU, vLLM would otherwise allocate nearly all of the RAM, and compile for minutes.
    cpu_arguments = {"kv_cache_memory_bytes": 2**30, "enforce_eager": True}
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        cpu_arguments["dtype"] = "float32"  # several times faster than emulated bfloat16
    return LLM(
        model,
        kv_transfer_config={"kv_connector": "KVBlendConnector", "kv_role": "kv_both"},
        max_model_len=-1,  # the most that fits
        **(cpu_arguments if current_platform.is_cpu() else {}),
    )


def make_sampling_params(max_tokens, **options):
    extra_args = {"kv_transfer_params": {"kvblend": options}}
    return SamplingParams(temperature=0, max_tokens=max_tokens, extra_args=extra_args)


def store_documents(llm, documents):
    """Each document's KV cache is computed once, on its own."""
    llm.generate(list(documents), make_sampling_params(1, store=True), use_tqdm=False)


def generate_answer(llm, text, max_tokens, **options):
    """Return the answer, the time to its first token in seconds, and kvblend's usage."""
    messages = [{"role": "user", "content": text}]
    llm.reset_prefix_cache()  # no request may hit an earlier one's prefix; stored KV is kept
    start, seconds = time.perf_counter(), None
    prompt_token_ids = llm.get_tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=False, return_dict=False
    )
    params = make_sampling_params(max_tokens, **options)
    # `llm.chat(messages, params)` does the same, but does not expose the first token's time.
    llm.llm_engine.add_request("request", {"prompt_token_ids": prompt_token_ids}, params)
    while llm.llm_engine.has_unfinished_requests():
        for output in llm.llm_engine.step():
            seconds = seconds or time.perf_counter() - start
            answer, transfer_params = output.outputs[0].text, output.kv_transfer_params
    return " ".join(answer.split()), seconds, transfer_params["kvblend"]


def compare_answers(llm, documents, instruction, max_tokens=32):
    """Print and return the answers with full prefill and with blending."""
    text = "\n\n".join([*documents, instruction])
    full, full_seconds, _ = generate_answer(llm, text, max_tokens, enabled=False)
    blended, seconds, usage = generate_answer(llm, text, max_tokens)
    print(f"  full prefill {full_seconds:7.3f} s  {full}")
    print(f"  blended      {seconds:7.3f} s  {blended}")
    if reason := usage.get("reason"):
        print(f"  nothing was reused: {reason}\n")
    else:
        print(
            f"  first token {full_seconds / seconds:.1f}x sooner; reused {usage['matched_tokens']}"
            f" of {usage['prompt_tokens']} tokens and recomputed {usage['recomputed_tokens']}\n"
        )
    return full, blended


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--limit", type=int, help="the number of questions")
    arguments = parser.parse_args()
    print(f"Starting vLLM with {arguments.model} ...", flush=True)
    llm = start_engine(arguments.model)
    print(f"Storing {len(CORPUS)} documents ...\n", flush=True)
    store_documents(llm, CORPUS.values())
    rng = random.Random(0)
    for document_name, question in list(QUESTIONS.items())[: arguments.limit]:
        # As from a retriever: the relevant page among seven others, in a new order each time.
        names = [document_name, *rng.sample(sorted(CORPUS.keys() - {document_name}), 7)]
        rng.shuffle(names)
        print(question)
        instruction = f"Question: {question}\nAnswer from the text above, in one short sentence."
        compare_answers(llm, [CORPUS[name] for name in names], instruction)


if __name__ == "__main__":
    main()
