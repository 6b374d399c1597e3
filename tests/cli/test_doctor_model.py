"""`kvblend doctor --model --self-check`."""

import pytest
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.cli.helpers import run_doctor, run_kvblend


@pytest.mark.parametrize(
    ("rope", "expected_exit_code", "expected_row"),
    [
        ({"rope_type": "default"}, 0, "can blend"),
        ({"rope_type": "dynamic", "factor": 4.0}, 1, "unsupported"),
    ],
)
def test_the_self_check_runs(tmp_path, rope, expected_exit_code, expected_row):
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=256,
        rope_parameters={"rope_theta": 10_000.0, **rope},
    )
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    tokenizer = Tokenizer(models.BPE({chr(index): index for index in range(128)}, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    exit_code, output_by_name = run_doctor(
        "--model", tmp_path, "--self-check", "--max-positions", 1024, "--attention", "sdpa"
    )
    assert exit_code == expected_exit_code and expected_row in output_by_name


def test_the_self_check_requires_a_model():
    result = run_kvblend("doctor", "--self-check")
    assert result.exit_code == 2 and "requires --model" in result.output


def test_a_directory_without_weights_is_reported(tmp_path):
    LlamaConfig().save_pretrained(tmp_path)
    exit_code, output_by_name = run_doctor("--model", tmp_path, "--self-check")
    assert exit_code == 1 and "not loaded" in output_by_name
