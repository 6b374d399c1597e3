"""The suite's directory and tables, without an engine."""

import json

import pytest
from msgspec.structs import replace

from kvblend.bench.results import Trial
from kvblend.bench.suite import fingerprints
from kvblend.bench.suite.directory import open_chunk_directory, open_database
from kvblend.bench.suite.records import Configuration, PairedTrials, WorkloadPlan
from kvblend.config import Settings
from kvblend.usage import Usage

BLENDED = Usage(prompt_tokens=100, matched_tokens=80, recomputed_tokens=8)
DECLINED = Usage(prompt_tokens=100, matched_tokens=0, recomputed_tokens=0, reason="not_faster")
STOCK = Trial(8, replace(DECLINED, reason="disabled"), "yes", 1, 0)


def save_results(
    directory, workload, pairs, *, method="fast", num_planned=None, source_digest=None
):
    source_digest = source_digest or fingerprints.compute_source_digest()
    configuration = Configuration(
        digest=source_digest, source_digest=source_digest, model="model", engine="", command=""
    )
    keys = [f"{workload}{index}" for index in range(num_planned or len(pairs))]
    plan = WorkloadPlan(workload, None if "timing" in workload else "f1", keys, {method: method})
    with open_database(directory, create=True) as database:
        database.save_configuration(configuration)
        database.extend_plan(source_digest, plan)
        for key, pair in zip(keys, pairs, strict=False):
            database.save_trials(source_digest, key, method, pair)


def make_pair(kl, usage=BLENDED, first_kl=None, *, score=0.5, is_timed=False):
    trial = Trial(1, usage, "no", score, kl) if kl else Trial(8, usage, "yes", 1, 0)
    first_turn = first_kl and Trial(1, BLENDED, kl=first_kl)
    return PairedTrials("set:0", STOCK, trial, first_turn, is_timed=is_timed)


@pytest.fixture
def read_tables(run_bench, tmp_path):
    """Returns each table's rows, as cells by column."""

    def parse_table(text):
        lines = [[cell.strip() for cell in line.split("|")] for line in text.splitlines()]
        return [dict(zip(lines[0], line, strict=True)) for line in lines[2:]]

    def parse_tables():
        sections = run_bench("--suite", tmp_path).stdout.split("\n\n")
        return [parse_table(section) for section in sections if section.startswith("|")]

    return parse_tables


def select_columns(rows, *columns):
    return [[row[column] for column in columns] for row in rows]


def test_declined_cases_do_not_lower_the_kl(tmp_path, read_tables):
    save_results(tmp_path, "a", [make_pair(0.2), make_pair(0, DECLINED)], num_planned=5)
    save_results(tmp_path, "b", [make_pair(0, DECLINED)] * 2)
    save_results(tmp_path, "c", [], num_planned=3)
    (rows,) = read_tables()
    columns = ("workload", "cases", "declined", "KL (95% CI)", "KL with declined", "same answer")
    assert select_columns(rows, *columns) == [
        ["a", "2 of 5", "1 not_faster", "0.2000", "0.1000", "0%"],
        ["b", "2", "2 not_faster", "declined", "", ""],
        ["c", "0 of 3", "", "", "", ""],
        ["pooled", "4 of 10", "3 not_faster", "0.2000", "0.0500", "0%"],
    ]
    scores = select_columns(rows, "stock", "score", "change (95% CI)")[0]
    assert scores == ["1.000", "0.500", "-0.500"]


def test_ratios_have_paired_intervals(tmp_path, read_tables):
    follow_ups = [make_pair(0.1, first_kl=0.05), make_pair(0.8, first_kl=0.4)]
    save_results(tmp_path, "follow-up", [*follow_ups, make_pair(0, DECLINED, first_kl=0.3)])
    timings = [
        PairedTrials("set:0", Trial(4 * t, STOCK.usage), Trial(t, BLENDED), is_timed=True)
        for t in (1, 9)
    ]
    save_results(tmp_path, "timing-100:set", timings)
    _, (follow_up,), (timing,) = read_tables()
    assert follow_up["both turns blended"] == "2 of 3"
    assert follow_up["KL ratio (95% CI)"] == "2.00 (2.00, 2.00)"
    assert timing["speed-up (95% CI)"] == "4.00 (4.00, 4.00)"
    assert timing["stock's TTFT"] == "20.000 s"


def test_a_follow_ups_recomputed_tokens_include_the_first_turns(tmp_path, read_tables):
    pair = make_pair(0.1, replace(BLENDED, recomputed_tokens=4), first_kl=0.1)
    save_results(tmp_path, "follow-up", [pair, make_pair(0, DECLINED, first_kl=0.3)])
    (row,), turns = read_tables()
    assert row["recomputed"] == "15.0%"
    columns = ("first turn: recomputed", "follow-up: recomputed")
    assert select_columns(turns, *columns) == [["10.0%", "5.0%"]]


def test_a_speed_up_excludes_saved_stock_times(tmp_path, read_tables):
    declined = make_pair(0, DECLINED, is_timed=True)
    save_results(tmp_path, "a", [make_pair(0.1), make_pair(0.1), declined])
    save_results(tmp_path, "b", [make_pair(0.1)])
    save_results(tmp_path, "c", [make_pair(0.1, is_timed=True)])
    (rows,) = read_tables()
    assert [row["speed-up (95% CI)"] for row in rows] == ["1.00 on 1", "", "8.00", ""]


def test_the_baseline_is_compared_only_on_cases_that_both_methods_blended(tmp_path, read_tables):
    baseline_pairs = [make_pair(0.4, score=0.75), make_pair(9)]
    save_results(tmp_path, "a", [make_pair(0.1)] * 3)  # the baseline does not run here
    save_results(tmp_path, "b", baseline_pairs, method="cacheblend", num_planned=3)
    save_results(tmp_path, "b", [make_pair(0.2), make_pair(0, DECLINED), make_pair(0.3)])
    _, rows = read_tables()
    columns = ("workload", "both blended", "KL ratio (95% CI)", "score difference (95% CI)")
    assert select_columns(rows, *columns) == [
        [workload, "1", "0.50", "-0.250"] for workload in ("b", "pooled")
    ]


def test_results_of_other_source_code_are_never_current(run_bench, tmp_path):
    save_results(tmp_path, "a", [make_pair(0.5)], source_digest="other")
    assert run_bench("--suite", tmp_path).stdout.startswith("STALE")
    save_results(tmp_path, "a", [make_pair(0.25)])
    (report,) = json.loads(run_bench("--suite", tmp_path, "--json").stdout)
    assert report["is_current"]
    assert report["rows"][0]["summary"]["quality"]["kl"] == 0.25


def test_a_smaller_run_hides_no_earlier_case(tmp_path, read_tables):
    save_results(tmp_path, "a", [make_pair(0.5)] * 3)
    save_results(tmp_path, "a", [], num_planned=1)
    assert read_tables()[0][0]["cases"] == "3"


def test_the_source_digest_covers_code_but_not_comments_or_tables(tmp_path, monkeypatch):
    files = fingerprints._list_source_files()
    assert {"kvblend_vllm/connector.py", "kvblend_attention/sdpa.py"} <= files.keys()
    assert all(any(n.startswith(each) for n in files) for each in fingerprints._IRRELEVANT_SOURCE)
    original_digest = fingerprints.compute_source_digest()

    def is_relevant(name, appended_text):
        (path := tmp_path / "edited.py").write_text(files[name].read_text("utf-8") + appended_text)
        monkeypatch.setattr(fingerprints, "_list_source_files", lambda: files | {name: path})
        return fingerprints.compute_source_digest() != original_digest

    assert is_relevant("kvblend/planning/budget.py", "RATIO = 1\n")
    assert not is_relevant("kvblend/planning/budget.py", "# A comment.\n")
    assert not is_relevant("kvblend/bench/suite/table.py", "RATIO = 1\n")
    assert is_relevant("kvblend/bench/runner.py", "RATIO = 1\n")


def test_stock_outputs_depend_on_fewer_arguments_than_results(tmp_path):
    def compute_digests(settings=None, **arguments):
        stock = fingerprints.compute_stock_digest(str(tmp_path), "engine", arguments)
        settings = Settings(**settings or {})
        return stock, fingerprints.compute_configuration_digest(stock, arguments, settings, "")

    def list_changes(*settings, **arguments):
        pairs = zip(original, compute_digests(*settings, **arguments), strict=True)
        return [first != second for first, second in pairs]

    original = compute_digests()
    assert list_changes({"host_gib": 0.5}, kv_cache_memory_bytes=1) == [False, False]
    assert list_changes({"codec": "lossless"}) == list_changes(block_size=16) == [False, True]
    assert list_changes(quantization="fp8") == [True, True]
    (tmp_path / "model.safetensors").write_text("other weights")
    assert list_changes() == [True, True]


def test_outdated_chunks_are_deleted_unless_another_run_uses_them(tmp_path):
    (tmp_path / "chunks-of-the-user").mkdir()
    with (
        open_chunk_directory(tmp_path, "a" * 64) as first,
        open_chunk_directory(tmp_path, "b" * 64),
    ):
        assert first.is_dir()
    with open_chunk_directory(tmp_path, "b" * 64) as second:
        assert set(tmp_path.iterdir()) == {second, tmp_path / "chunks-of-the-user"}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--suite missing", "missing has no results"),
        ("--suite corrupt", "file is not a database"),
        ("--suite new --model model", "needs case files"),
        ("--suite new cases.jsonl", "--model is required"),
        ("--suite cases.jsonl cases.jsonl --model model", "cannot create cases.jsonl"),
        ("--suite new cases.jsonl --model model --methods stock", "other than stock"),
        ("--suite new cases.jsonl --model model --workloads xquad", "unknown workload"),
        ("--suite new cases.jsonl --model model --offset 1", "--offset cannot be used"),
        ("cases.jsonl --model model --workloads code", "--workloads needs --suite"),
        ("cases.jsonl --model model --timed-cases 1", "--timed-cases needs --suite"),
    ],
)
def test_invalid_flags_are_rejected_before_an_engine_starts(
    run_bench, tmp_path, arguments, expected_message
):
    (tmp_path / "corrupt").mkdir()
    (tmp_path / "corrupt" / "suite.sqlite").write_text("text")
    result = run_bench(*arguments.split())
    assert result.exit_code == 1
    assert expected_message in result.stderr
