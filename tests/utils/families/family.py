"""How a model family's tiny checkpoint is built, saved and loaded."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

from tests.utils.families.weights import randomize_constant_parameters, scale_queries
from tests.utils.models import MAX_POSITIONS, load_smol_tokenizer

_TEXT_DEFAULTS = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": MAX_POSITIONS,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "tie_word_embeddings": True,
}


class PerLayer(tuple):
    """A config value that is repeated and truncated to a list of `num_hidden_layers` items."""


@dataclass(frozen=True)
class Vision:
    """The parts of a multimodal checkpoint that surround its text model."""

    # From the text config and the special tokens' ids, such as {"image_token_id": 49152}, to the
    # top-level config's arguments other than `text_config`.
    make_config: Callable[[dict, dict[str, int]], dict]
    # The content of each JSON file, by file name.
    processor_files: dict[str, dict]
    # Added to the tokenizer, by the name of the tokenizer's attribute.
    special_tokens: dict[str, str]


@dataclass(frozen=True)
class Family:
    model_type: str
    # A value may be a `PerLayer`, or a function of the config's other values.
    text_config: dict
    vision: Vision | None = None
    # Keyword arguments of `start_offline_engine` in the current environment.
    engine_arguments: dict = field(default_factory=dict)

    def save(self, directory, **config_overrides):
        """Write a float32 checkpoint. `config_overrides` apply to the text config."""
        import torch
        from transformers import AutoConfig

        tokenizer = self._make_tokenizer()
        arguments = self._make_text_config({"vocab_size": len(tokenizer)} | config_overrides)
        if self.vision:
            token_ids = {
                f"{name}_id": tokenizer.convert_tokens_to_ids(token)
                for name, token in self.vision.special_tokens.items()
            }
            arguments = self.vision.make_config(arguments, token_ids) | {
                "text_config": arguments,
                "initializer_range": arguments["initializer_range"],
                "tie_word_embeddings": arguments["tie_word_embeddings"],
            }
        torch.manual_seed(0)
        model = self._get_auto_class().from_config(
            AutoConfig.for_model(self.model_type, **arguments)
        )
        randomize_constant_parameters(model)
        scale_queries(model)
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        if self.vision:
            for file_name, content in self.vision.processor_files.items():
                Path(directory, file_name).write_text(json.dumps(content))
        return str(directory)

    def load_transformers_model(self, directory, **options):
        return self._get_auto_class().from_pretrained(directory, **options).eval()

    def _get_auto_class(self):
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        return AutoModelForImageTextToText if self.vision else AutoModelForCausalLM

    def _make_tokenizer(self):
        if not self.vision:
            return load_smol_tokenizer()
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(
            load_smol_tokenizer().name_or_path,
            extra_special_tokens=dict(self.vision.special_tokens),
        )

    def _make_text_config(self, overrides):
        config = copy.deepcopy(_TEXT_DEFAULTS | self.text_config | overrides)
        for name, value in config.items():
            if isinstance(value, PerLayer):
                config[name] = list(islice(cycle(value), config["num_hidden_layers"]))
            elif callable(value):
                config[name] = value(config)
        return config
