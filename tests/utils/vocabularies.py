"""A real tokenizer of each family."""

import json
from functools import cache

from tests.utils.models import SMOL
from tests.utils.texts import PASSAGES

FAMILIES = ["byte-level", "unigram", "byte-fallback"]


@cache
def load_tokenizer(family):
    from transformers import AutoTokenizer

    if family == "byte-fallback":
        return _train_llama_style_tokenizer()
    names = {"byte-level": SMOL, "unigram": "FacebookAI/xlm-roberta-base"}
    return AutoTokenizer.from_pretrained(names[family])


def _train_llama_style_tokenizer():
    """BPE with a dummy space in front, and a token for each byte of an unknown character."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trained.train_from_iterator(PASSAGES, trainers.BpeTrainer(vocab_size=700, show_progress=False))
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    names = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(trained.get_vocab())]
    vocabulary = {name: token_id for token_id, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("\u2581", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")
