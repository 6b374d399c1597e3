"""`kvblend doctor --model`, which reads only the model's config."""

import json
import subprocess
import sys
import threading
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata

import pytest
from huggingface_hub import constants as hub_constants
from transformers import AutoConfig

from kvblend.blend import adapter_registry
from tests.cli.helpers import run_doctor
from tests.utils.models import SMOL

MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
DYNAMIC_NTK = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
UNKNOWN_SUFFIX = "; the engine's self-check decides"


@pytest.fixture(scope="module", autouse=True)
def cache_package_metadata():
    """Each command would otherwise scan the installed packages several times."""
    with pytest.MonkeyPatch.context() as patch:
        entry_points = cache(metadata.entry_points)
        patch.setattr(metadata, "entry_points", entry_points)
        patch.setattr(adapter_registry, "entry_points", entry_points)
        patch.setattr(metadata, "version", cache(metadata.version))
        yield


def check_fields(directory, fields, *flags):
    (directory / "config.json").write_text(json.dumps(fields))
    return run_doctor("--model", directory, *flags)


def check_model_type(directory, model_type, overrides):
    AutoConfig.for_model(model_type, **overrides).save_pretrained(directory)
    return run_doctor("--model", directory)


# Each size is in elements per token. A segment's state is divided by its 256 tokens.
@pytest.mark.parametrize(
    ("model_type", "overrides", "expected_layers", "expected_size", "expected_calibration"),
    [
        ("llama", {"num_key_value_heads": 8}, "32 full attention", 32 * 2 * 8 * 128, None),
        ("mistral", {}, "32 sliding attention", 32 * 2 * 8 * 128, None),
        ("qwen3_moe", {"head_dim": 128}, "24 full attention", 24 * 2 * 4 * 128, None),
        ("falcon", {}, "32 full attention", 32 * 2 * 1 * 64, None),
        ("gptj", {}, "28 full attention", 28 * 2 * 16 * 256, None),
        ("gemma3", {}, "22 sliding attention, 4 full attention", 26 * 2 * 4 * 256, None),
        (
            "gpt_oss",
            {},
            "18 sliding attention with sinks, 18 full attention with sinks",
            36 * 2 * 8 * 64,
            "sinks",
        ),
        (
            "laguna",
            {
                "num_hidden_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"],
                "swa_attention_sink_enabled": True,
            },
            "1 sliding attention with sinks, 1 full attention",
            2 * 2 * 8 * 128,
            "sinks",
        ),
        (
            "llama4",
            {},
            "36 chunked attention, 12 full attention",
            48 * 2 * 8 * 128,
            "chunked attention",
        ),
        (
            "qwen3_vl",
            {"text_config": {"rope_parameters": MROPE}},
            "32 full attention",
            32 * 2 * 32 * 128,
            "M-RoPE",
        ),
        (
            "gemma4",
            {},
            "25 sliding attention, 5 full attention",
            2 * 4 * (25 * 256 + 5 * 512),
            "different head sizes",
        ),
        (
            "gemma3n_text",
            {},
            "16 sliding attention, 12 sliding attention with shared KV, 4 full attention, "
            "3 full attention with shared KV",
            20 * 2 * 2 * 256,
            "shared KV",
        ),
        (
            "qwen3_next",
            {},
            "36 gated delta net, 12 full attention",
            12 * 2 * 2 * 256 + 36 * (32 * 2 * 128 * 128 + 3 * 8192) / 256,
            "recurrent layers",
        ),
        (
            "nemotron_h",
            {"hybrid_override_pattern": "M-M*"},
            "2 Mamba2, 1 feed-forward, 1 full attention",
            2 * 8 * 128 + 2 * (128 * (128 * 64 + 1) + 3 * 10240) / 256,
            "recurrent layers",
        ),
        (
            "granitemoehybrid",
            {"num_hidden_layers": 3, "layer_types": ["mamba", "mamba", "attention"]},
            "2 Mamba2, 1 full attention",
            2 * 32 * 128 + 2 * (128 * (256 * 64 + 1) + 3 * 8704) / 256,
            "recurrent layers",
        ),
        (
            "falcon_h1",
            {},
            "32 Mamba2 + full attention",
            32 * 2 * 8 * 128 + 32 * (128 * (256 * 8 + 1) + 3 * 1536) / 256,
            "recurrent layers",
        ),
        ("deepseek_v3", {}, "61 MLA", 61 * (512 + 64), "MLA"),
    ],
)
def test_supported_models(
    tmp_path, model_type, overrides, expected_layers, expected_size, expected_calibration
):
    exit_code, rows = check_model_type(tmp_path, model_type, overrides)
    assert exit_code == 0 and "can blend" in rows
    assert rows["layers"] == expected_layers
    assert rows["stored"].startswith(f"{2 * expected_size:,.0f} bytes per token in bfloat16")
    if expected_calibration:
        assert rows["calibration"].startswith(f"starts in calibration ({expected_calibration})")
    else:
        assert rows["calibration"] == "not required"


@pytest.mark.parametrize(
    ("model_type", "overrides", "expected_reason"),
    [
        ("mamba2", {}, "no attention layers"),
        ("granitemoehybrid", {}, "no attention layer with KV"),
        ("jamba", {}, "Mamba1"),
        ("lfm2", {"full_attn_idxs": [2]}, "short convolution"),
        ("kimi_linear", {}, "KDA"),
        ("minimax", {}, "lightning attention"),
        ("recurrent_gemma", {}, "RG-LRU"),
        ("deepseek_v32", {}, "indexer"),
        ("glm_moe_dsa", {}, "indexer"),
        ("qwen4_exp", {}, "indexer"),
        ("deepseek_v4", {}, "compresses KV"),
        ("mimo_v2_flash", {}, "v_head_dim=128"),
        ("olmo_hybrid", {}, "class of its own"),
        ("bloom", {}, "ALiBi"),
        ("mpt", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gpt2", {}, "learned or sinusoidal"),
        ("xglm", {}, "learned or sinusoidal"),
        ("modernbert", {}, "an encoder model"),
        ("whisper", {}, "encoder-decoder"),
        ("vit", {}, "not a causal language model"),
        ("qwen3", {"architectures": ["Qwen3ForSequenceClassification"]}, "pooling"),
        ("qwen3", {"architectures": ["Qwen3Model"]}, "pooling"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("mllama", {}, "cross-attention"),
        ("diffusion_gemma", {}, "diffusion"),
        ("gemma3_text", {"layer_types": ["chunked_attention"] * 26}, "previous chunk"),
        ("unlimited_ocr", {}, "reference sliding window"),
        ("minimax_m3_vl", {}, "attention class of its own"),
        ("muse_spark", {}, "fused kernel"),
    ],
)
def test_unsupported_models(tmp_path, model_type, overrides, expected_reason):
    exit_code, rows = check_model_type(tmp_path, model_type, overrides)
    assert exit_code == 1 and expected_reason in rows["unsupported"]


@pytest.mark.parametrize(
    ("fields", "expected_row", "expected_text"),
    [
        # A published config omits values that equal the defaults of its class.
        (
            {"model_type": "gemma3", "text_config": {"num_hidden_layers": 6}},
            "stored",
            f"{6 * 2 * 4 * 256 * 2:,} bytes",
        ),
        ({"model_type": "llama", "torch_dtype": "float16"}, "stored", "in float16"),
        ({"model_type": "llama", "torch_dtype": "float32"}, "stored", "in bfloat16"),
        (
            {"model_type": "qwen2_vl", "rope_scaling": {"type": "mrope", "mrope_section": [64]}},
            "calibration",
            "M-RoPE",
        ),
        (
            {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]},
            "can blend",
            "61 layers",
        ),
        ({"model_type": "custom", "index_topk": 2048}, "unsupported", "indexer"),
        ({"model_type": "custom", "attn_type_list": [0, 1]}, "unsupported", "lightning"),
        ({"model_type": "step5_vl"}, "unsupported", "attention class"),
        ({"model_type": "custom"}, "unknown", f"no model_type 'custom'{UNKNOWN_SUFFIX}"),
        ({"model_type": "custom", "llm_config": {"model_type": "qwen3"}}, "unknown", "'custom'"),
        ({"model_type": "custom", "llm_config": {"model_type": "qwen3"}}, "layers", "32 full"),
        ({"model_type": "llama", "architectures": ["CustomLM"]}, "unknown", "'CustomLM'"),
        ({"model_type": "llama", "num_hidden_layers": "two"}, "unknown", "num_hidden_layers"),
        ({"model_type": "custom", "layer_types": 3}, "unknown", "unexpected value"),
        ({"model_type": "dory"}, "unknown", "more than once"),
        ({}, "unknown", "the config has no model_type"),
    ],
)
def test_config_files(tmp_path, fields, expected_row, expected_text):
    exit_code, rows = check_fields(tmp_path, fields)
    assert expected_text in rows[expected_row]
    assert exit_code == (0 if "can blend" in rows else 1)


def test_max_positions_avoids_a_change_of_rope(tmp_path):
    fields = {"model_type": "llama", "rope_parameters": DYNAMIC_NTK}
    exit_code, rows = check_fields(tmp_path, fields)
    assert exit_code == 1 and "--max-model-len 2048" in rows["unsupported"]
    assert check_fields(tmp_path, fields, "--max-positions", 2049)[0] == 1
    exit_code, rows = check_fields(tmp_path, fields, "--max-positions", 2048)
    assert (exit_code, rows["can blend"]) == (0, "32 layers, 2,048 positions")


def test_longrope_is_supported_at_any_length(tmp_path):
    fields = {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": LONGROPE}
    assert check_fields(tmp_path, fields)[1]["can blend"] == "32 layers, 4,096 positions"
    exit_code, rows = check_fields(tmp_path, fields, "--max-positions", 8192)
    assert (exit_code, rows["can blend"]) == (0, "32 layers, 8,192 positions")


def test_the_config_check_imports_no_modeling_code(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    script = (
        "import sys, kvblend_transformers as connector\n"
        "print(connector.check.check_config(sys.argv[1], None).status)\n"
        "print('transformers.modeling_utils' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output.splitlines() == ["can blend", "False"]


def test_a_named_adapter_is_checked(tmp_path):
    exit_code, rows = check_fields(tmp_path, {"model_type": "llama"}, "--attention", "sdpa")
    assert (exit_code, rows["sdpa"]) == (0, "usable, and selected")
    exit_code, rows = check_fields(tmp_path, {"model_type": "llama"}, "--attention", "flash")
    assert exit_code == 1 and "no such adapter" in rows["failed"]


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit(9)")
    fields = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.CustomConfig"}}
    exit_code, rows = check_fields(tmp_path, fields)
    assert exit_code == 1 and rows["unknown"].endswith(UNKNOWN_SUFFIX)


@pytest.mark.parametrize(
    ("content", "argument", "expected_message"),
    [
        (None, ".", "config.json: No such file"),
        (None, "missing", "neither an existing path nor a valid repository id"),
        (b'{"model_type": ', ".", "is not valid JSON: Expecting value: line 1"),
        (b"\xff\xfe\xff", ".", "is not valid JSON"),
        (b"[]", "config.json", "is not a JSON object"),
        (None, "model.gguf", "is not a JSON file"),
    ],
)
def test_unreadable_paths(tmp_path, content, argument, expected_message):
    (tmp_path / "model.gguf").touch()
    if content:
        (tmp_path / "config.json").write_bytes(content)
    exit_code, rows = run_doctor("--model", tmp_path / argument)
    assert exit_code == 1 and expected_message in rows["not loaded"]


class FakeHubHandler(BaseHTTPRequestHandler):
    """Fails each request with the error code that the repository is named after."""

    def do_HEAD(self):
        error_code = self.path.split("/")[2]
        self.send_response(403 if error_code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", error_code)
        self.end_headers()


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        path_template = hub_constants.HUGGINGFACE_CO_URL_TEMPLATE.removeprefix(
            hub_constants.ENDPOINT
        )
        url_template = f"http://127.0.0.1:{server.server_port}{path_template}"
        monkeypatch.setattr(hub_constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path))
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("error_code", "is_offline", "expected_message"),
    [
        ("GatedRepo", False, "is a gated repository"),
        ("RepoNotFound", False, "neither an existing path nor a repository"),
        ("EntryNotFound", False, "without a config.json"),
        ("RepoNotFound", True, "could not be downloaded (OfflineModeIsEnabled"),
    ],
)
@pytest.mark.usefixtures("fake_hub")
def test_hub_errors(monkeypatch, error_code, is_offline, expected_message):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", is_offline)
    exit_code, rows = run_doctor("--model", f"test/{error_code}")
    assert exit_code == 1 and expected_message in rows["not loaded"]


def test_a_published_model():
    exit_code, rows = run_doctor("--model", SMOL)
    assert (exit_code, rows["can blend"]) == (0, "30 layers, 8,192 positions")
    assert rows["stored"] == "23,040 bytes per token in bfloat16, and 9,051 with the compact codec"
