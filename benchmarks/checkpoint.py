"""Checkpoints with random weights and a synthetic tokenizer, which need no network.

python -m benchmarks.checkpoint SHAPE DIRECTORY
"""

import sys
from pathlib import Path

MAX_MODEL_LEN = 34_816
FIRST_WORD_ID = 3

_LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_SMALL = {
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.04,  # so that attention is far from uniform
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
_NARROW = {
    "vocab_size": 4096,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 36,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
SHAPES = {
    "llama-8b": ("llama", _LLAMA_8B),
    "llama-small": ("llama", _SMALL),
    "qwen3-small": ("qwen3", _SMALL),
    "qwen3-moe-small": ("qwen3_moe", _SMALL | _EXPERTS),
    "gemma3-small": ("gemma3_text", _SMALL | {"head_dim": 256, "sliding_window": 512}),
    # Its arithmetic is negligible, so it shows the host time that a GPU would not shorten.
    "qwen3-narrow": ("qwen3", _NARROW),
}


def write_checkpoint(shape, directory):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    model_type, sizes = SHAPES[shape]
    config = AutoConfig.for_model(
        model_type, bos_token_id=1, eos_token_id=2, max_position_embeddings=MAX_MODEL_LEN, **sizes
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(directory)
    special_tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [f"w{index}" for index in range(FIRST_WORD_ID, sizes["vocab_size"])]
    vocabulary = {word: index for index, word in enumerate([*special_tokens.values(), *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(directory)


if __name__ == "__main__":
    write_checkpoint(sys.argv[1], Path(sys.argv[2]))
