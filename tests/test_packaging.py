"""A wheel from this checkout, used from somewhere else."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = {"kvblend", "kvblend_attention", "kvblend_transformers", "kvblend_vllm"}
SCRIPT = """
import sys, kvblend, kvblend_transformers
from models import load_smol_tokenizer, make_tiny_model, random_token_ids
assert kvblend.__file__.startswith(sys.argv[1]), kvblend.__file__
blend = kvblend_transformers.KVBlend(make_tiny_model("llama", {}), load_smol_tokenizer())
blend.store(random_token_ids(100, 0))
prompt = random_token_ids(9, 1) + random_token_ids(100, 0) + random_token_ids(9, 2)
print(blend.prefill(prompt).usage.matched_tokens)
"""


def test_the_wheel_holds_four_typed_packages_and_blends(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == PACKAGES
    assert all((site / name / "py.typed").exists() for name in PACKAGES)
    (site / "models.py").write_bytes((ROOT / "tests/utils/models.py").read_bytes())
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-c", SCRIPT, site]
    assert int(subprocess.check_output(command, cwd=tmp_path, env=environment)) > 90
