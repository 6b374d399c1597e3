"""Blending with a Hugging Face model and its own `generate()`. No vLLM is needed.

python examples/blend_transformers.py [--model MODEL]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvblend_transformers import KVBlend

CORPUS_DIRECTORY = Path(__file__).with_name("corpus")
QUESTION = "Question: What is the name of the ferry?\nAnswer from the text above, in one sentence."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model_name = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", "float32")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype).to(device)
    paths = [CORPUS_DIRECTORY / f"{name}.md" for name in ("castle", "ferry", "birds")]
    documents = [path.read_text("utf-8") for path in paths]

    with KVBlend(model, tokenizer) as blend:
        for document in documents:
            blend.store(document)

        messages = [{"role": "user", "content": "\n\n".join([*documents, QUESTION])}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
        ).to(model.device)
        prefill = blend.prefill(inputs.input_ids)
        output = model.generate(**inputs, cache=prefill.cache, max_new_tokens=32, do_sample=False)

    usage = prefill.usage
    print(tokenizer.decode(output[0, usage.prompt_tokens :], skip_special_tokens=True))
    print(f"reused {usage.matched_tokens} of {usage.prompt_tokens} tokens")


if __name__ == "__main__":
    main()
