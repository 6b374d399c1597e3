"""Access to the fixtures that version 0.1.0 wrote. See tests/data/format_v1/README.md."""

import json
from pathlib import Path
from unittest.mock import patch

DATA_DIRECTORY = Path(__file__).parents[1] / "data" / "format_v1"
CHECKPOINT = DATA_DIRECTORY / "checkpoint"


def read_json(name):
    return json.loads((DATA_DIRECTORY / name).read_text())


IDENTIFIERS = read_json("identifiers.json")
CONTENTS = read_json("contents.json")
ENTRIES = CONTENTS["redis"]["entries"] | CONTENTS["disk"]["entries"]


def read_chunk_file(name):
    key = ENTRIES[name]["key"]
    return (DATA_DIRECTORY / f"disk/kvblend-1/{key[:2]}/{key}.safetensors").read_bytes()


def freeze_config_dict(config, engine_name):
    """Patch `config.to_dict`, whose keys depend on the installed Transformers version."""
    config_dict = read_json("config_dicts.json")[engine_name]
    return patch.object(type(config), "to_dict", lambda _: dict(config_dict))
