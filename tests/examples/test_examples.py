"""Each example runs in a process of its own, with the smallest model."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.utils.engines import ENVIRONMENT
from tests.utils.models import SMOL
from tests.utils.servers import find_free_port

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
# The three offline examples, sharing one engine.
OFFLINE_SCRIPT = """
import functools, blend, blend_qa, blend_summarize
blend.start_engine = functools.cache(blend.start_engine)
for example in (blend, blend_qa, blend_summarize):
    example.main()
"""


def run_command(*command, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | ENVIRONMENT | {"PATH": path} | variables
    process = subprocess.run(
        command, cwd=EXAMPLES_DIRECTORY, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def parse_reuse_ratios(output):
    return [
        int(num_reused) / int(num_tokens)
        for num_reused, num_tokens in re.findall(r"reused (\d+) of (\d+)", output)
    ]


@pytest.mark.matrix
@pytest.mark.vllm
@pytest.mark.official
def test_offline_examples():
    arguments = "--model", SMOL, "--limit", "1"
    output = run_command(
        "python", "-c", OFFLINE_SCRIPT, *arguments, VLLM_ENABLE_V1_MULTIPROCESSING="0"
    )
    assert [ratio > 0.85 for ratio in parse_reuse_ratios(output)] == [True] * 3
    assert "Mean F1: " in output
    assert "Mean ROUGE-L: " in output


def test_transformers_example():
    output = run_command("python", "blend_transformers.py", "--model", SMOL)
    assert "Silver Heron" in output
    assert parse_reuse_ratios(output)[0] > 0.85


@pytest.mark.vllm
@pytest.mark.official
def test_rag_client(server, tmp_path):
    question = "What is the name of the ferry?"
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    # One document alone is about as fast to prefill as to blend.
    for name in ("ferry", "castle", "orchard"):
        shutil.copy(EXAMPLES_DIRECTORY / "corpus" / f"{name}.md", corpus)
    run_command("kvblend", "warm", corpus, "--url", server.url, XDG_CACHE_HOME=str(tmp_path))
    output = run_command(
        "python", "rag_client.py", question, "--url", server.url, "--corpus", corpus
    )
    assert "Silver Heron" in output
    assert parse_reuse_ratios(output)[0] > 0.7


@pytest.mark.vllm
@pytest.mark.matrix  # the model computes thousands of tokens
def test_coding_agent(server):
    output = run_command("python", "coding_agent.py", "--url", server.url)
    counts = re.findall(r"matched (\d+) of (\d+) tokens, recomputed (\d+)", output)
    assert len(counts) == 5, output
    *_, (last_matched, last_total, last_recomputed), (matched, total, _) = [
        tuple(map(int, turn)) for turn in counts
    ]
    assert last_recomputed < last_matched < last_total, output
    assert last_matched > 0.5 * last_total, output
    assert total < last_total, output  # the history was compacted
    assert matched > 0.5 * total, output


@pytest.mark.vllm
@pytest.mark.official
@pytest.mark.matrix  # it starts two servers; `test_sharing.py` covers the Redis tier
def test_two_replicas(tmp_path):
    for name in ("ferry", "castle", "birds", "cheese"):
        shutil.copy(EXAMPLES_DIRECTORY / "corpus" / f"{name}.md", tmp_path)
    ports = {f"{name}_PORT": str(find_free_port()) for name in ("FIRST", "SECOND", "REDIS")}
    output = run_command(
        "./two_replicas.sh", SMOL, "--dtype", "float32", **ports, CORPUS=str(tmp_path)
    )
    assert "Stored 4 documents" in output
    assert parse_reuse_ratios(output)[0] > 0.8, output
