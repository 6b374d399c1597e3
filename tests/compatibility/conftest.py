import shutil

import pytest

from tests.compatibility.format_v1 import CHECKPOINT, DATA_DIRECTORY, freeze_config_dict
from tests.utils.servers import Redis


@pytest.fixture
def disk_path(tmp_path):
    return str(shutil.copytree(DATA_DIRECTORY / "disk", tmp_path / "disk"))


@pytest.fixture
def redis_server(tmp_path):
    shutil.copy(DATA_DIRECTORY / "dump.rdb", tmp_path)
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(CHECKPOINT)


@pytest.fixture
def model():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype="float32")
    with freeze_config_dict(model.config, "transformers"):
        yield model
