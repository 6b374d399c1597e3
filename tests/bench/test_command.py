"""What `kvblend bench` does without an engine."""

import json
import re

import pytest

from kvblend.bench.methods import parse_methods
from kvblend.bench.results import CaseResult, Results, Setup, Trial, load_results
from kvblend.bench.summary import summarize_results
from kvblend.bench.table import format_results
from kvblend.cli.common import parse_key_values
from kvblend.config import Options
from kvblend.usage import Usage


def save_results(path, first_token_seconds, reason=None, model="model"):
    """Stock takes 8 s and scores 1, and `fast` scores half."""

    def make_usage(reason):
        num_matched, num_recomputed = (0, 0) if reason else (80, 8)
        return Usage(
            prompt_tokens=100,
            matched_tokens=num_matched,
            recomputed_tokens=num_recomputed,
            reason=reason,
        )

    stock = Trial(8, make_usage("disabled"), "yes", 1, 0)
    cases = [
        CaseResult(
            "set:0",
            ["yes"],
            {"stock": stock, "fast": Trial(seconds, make_usage(reason), "no", 0.5, 0.25)},
        )
        for seconds in first_token_seconds
    ]
    setup = Setup(layout="plain", instruction="", metric="f1", answer_tokens=14, seed=0)
    Results(
        command="", model=model, engine="", setup=setup, methods=["stock", "fast"], cases=cases
    ).save(path)
    return path


def test_saved_runs_are_merged_and_plotted(run_bench, tmp_path):
    paths = save_results(tmp_path / "a.json", [1]), save_results(tmp_path / "b.json", [2, 6])
    _, fast = json.loads(run_bench("--redraw", *paths, "--json").stdout)
    assert fast["speed"] == {"median_seconds": 2, "p99_seconds": 5.92, "speedup": 4}
    assert (fast["matched"], fast["recomputed"]) == (0.8, 0.1)
    assert fast["quality"]["change_interval"] == [-0.5, -0.5]
    assert (fast["quality"]["kl"], fast["quality"]["same_answer"]) == (0.25, 0)
    assert "| 4.00x " in run_bench("--redraw", *paths, "--plot", tmp_path / "plot.svg").stdout
    assert "times faster than stock" in (tmp_path / "plot.svg").read_text()
    other = save_results(tmp_path / "c.json", [1], model="other")
    assert "has model 'other'" in run_bench("--redraw", *paths, other).stderr


@pytest.mark.parametrize(("reason", "expected_exit_code"), [("no_match", 1), ("look_alike", 0)])
def test_never_blending_is_an_error_except_for_look_alike(
    run_bench, tmp_path, reason, expected_exit_code
):
    result = run_bench("--redraw", save_results(tmp_path / "a.json", [8], reason))
    assert f"fast reused nothing in 1 of 1 requests: {reason}" in result.stdout
    assert result.exit_code == expected_exit_code
    assert ("no request was blended" in result.stderr) == bool(expected_exit_code)


def test_tokens_that_a_blend_skipped_are_reported(tmp_path):
    results = load_results([save_results(tmp_path / "a.json", [1, 2])])
    for case in results.cases:
        case.trials["fast"].usage.skipped_tokens = {"repeated_prefix": 7}
    output = format_results(results, summarize_results(results))
    assert "fast did not reuse 14 stored tokens of blended requests: repeated_prefix" in output


def test_tables_are_untruncated_markdown_at_any_terminal_width(tmp_path, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    results = load_results([save_results(tmp_path / "a.json", [1, 2])])
    results.cases[0].name = "[bold]set:0"
    _, _, quality_table = format_results(results, summarize_results(results)).split("\n\n")
    assert quality_table.splitlines() == [
        "| method | F1    | on [bold]set | on set | change (95% CI)         | same answer "
        "| KL (95% CI)             |",
        "|--------|-------|--------------|--------|-------------------------|-------------"
        "|-------------------------|",
        "| stock  | 1.000 | 1.000        | 1.000  |                         |             "
        "|                         |",
        "| fast   | 0.500 | 0.500        | 0.500  | -0.500 (-0.500, -0.500) | 0%          "
        "| 0.2500 (0.2500, 0.2500) |",
    ]


@pytest.mark.parametrize("set_name", ["a|b", "a\\|b", "a\nb"])
def test_a_file_name_cannot_add_a_column_or_a_row(tmp_path, set_name):
    results = load_results([save_results(tmp_path / "a.json", [1, 2])])
    results.cases[0].name = f"{set_name}:0"
    _, _, quality_table = format_results(results, summarize_results(results)).split("\n\n")
    rows = re.sub(r"\\.", "", quality_table).splitlines()
    assert [row.count("|") for row in rows] == [8] * 4


def test_method_lists_are_parsed():
    assert parse_methods("cacheblend+ratio=0.3, stock,ratio=0.15") == {
        "stock": Options(enabled=False),
        "cacheblend+ratio=0.3": Options(selector="cacheblend", preamble="bos", recompute_ratio=0.3),
        "ratio=0.15": Options(recompute_ratio=0.15),
    }


def test_values_are_json_or_text():
    pairs = ["enforce-eager=True", "n=2", "dtype=float32", "url=a=b"]
    assert parse_key_values(pairs) == {
        "enforce_eager": True,
        "n": 2,
        "dtype": "float32",
        "url": "a=b",
    }


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--methods quick", "unknown method 'quick'"),
        ("--methods ratio=2", "recompute_ratio"),
        ("--methods ratio=much", "must be a number"),
        ("--parts speed", "--parts must be a subset"),
        ("--set hots_gib=1", "hots_gib"),
        ("--engine dtype", "KEY=VALUE"),
        ("--offset 1", "skips every case"),
        ("--output cases.jsonl", "would be overwritten"),
        ("--output missing/a.json", "cannot write"),
        ("--plot a.doc", "must end in"),
        ("--plot a.png --parts timing", "needs quality"),
        ("--recall all", "either"),
        ("--tokens 2000 -e max_model_len=1024", "exceed max_model_len"),
        ("--recall all --tokens 200001", "at most 200,000"),
        ("--redraw", "not a saved benchmark"),
    ],
)
def test_invalid_flags_are_rejected_before_an_engine_starts(run_bench, arguments, expected_message):
    files = [] if "--recall all --tokens" in arguments else ["cases.jsonl"]
    result = run_bench(*files, "--model", "model", *arguments.split())
    assert result.exit_code == 1
    assert expected_message in result.stderr
