"""The workloads have the shapes that their names state, and the table counts them correctly."""

import json
from itertools import pairwise
from random import Random

import pytest

from benchmarks.workloads.__main__ import main
from benchmarks.workloads.fitting import fit_workload
from benchmarks.workloads.replay import (
    TokenizedRequest,
    WorkloadModel,
    replay_requests,
    save_workload_model,
    start_workload_engine,
)
from benchmarks.workloads.rows import ROWS
from benchmarks.workloads.table import count_repeated_tokens, format_notes
from benchmarks.workloads.workload import load_texts
from kvblend.errors import ConfigError
from tests.utils.models import load_smol_tokenizer, random_token_ids


def make_workload(name):
    return ROWS[name].make_workload(load_texts(None), Random(0))


def run_benchmark(capsys, *arguments):
    """The table's cells, by workload and column."""
    main(list(arguments))
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    columns, *rows = [line.strip("| ").split(" | ") for line in lines]
    return {cells[0]: dict(zip(columns, cells, strict=True)) for cells in rows}


def test_repeated_tokens_need_a_window_of_a_stored_text_or_an_earlier_request():
    stored, new = list(range(100, 140)), list(range(200, 230))
    reply = list(range(300, 317))
    prompts = [stored[5:25] + new + new, [1, *new[:15], 2, *new[10:]], [1], reply]
    requests = [TokenizedRequest(prompt, reply) for prompt in prompts]
    assert count_repeated_tokens([stored], requests) == [20, 20, 0, 17]


@pytest.mark.parametrize("name", ["insert-prose", "insert-code", "edit-prose", "edit-code"])
def test_edited_files_differ_from_stored_files_only_before_the_last_third(name):
    workload = make_workload(name)
    for text, request in zip(workload.stored_files.values(), workload.requests, strict=True):
        assert text not in request.messages[-1]["content"]
        assert text[len(text) * 2 // 3 :] in request.messages[-1]["content"]


def test_timestamp_changes_in_every_request():
    requests = make_workload("timestamp-chat").requests
    assert len({request.messages[0]["content"] for request in requests}) == len(requests)
    assert all(request.is_measured == (len(request.messages) >= 6) for request in requests)


@pytest.mark.parametrize("name", ["compaction-chat", "compaction-agent"])
def test_only_the_first_request_after_a_compaction_is_measured(name):
    requests = make_workload(name).requests
    assert any(request.is_measured for request in requests)
    for index, request in enumerate(requests):
        is_new = all(earlier.messages[:3] != request.messages[:3] for earlier in requests[:index])
        is_summary = request.messages[1]["content"].startswith("Summary")
        assert request.is_measured == (is_new and is_summary)


@pytest.mark.parametrize("name", ["timestamp-chat", "compaction-chat", "agent-task-time"])
def test_each_reply_follows_its_request_in_a_later_one(name):
    requests = make_workload(name).requests
    assert sum(request.reply is None for request in requests) <= 4  # one for each session
    for index, request in enumerate(requests):
        expected = [request.messages[-1], {"role": "assistant", "content": request.reply}]
        is_found = any(later.messages[-3:-1] == expected for later in requests[index + 1 :])
        assert is_found == (request.reply is not None)


def test_tool_definitions_change_only_their_order():
    prompts = [request.messages[0]["content"] for request in make_workload("tool-order").requests]
    for first, second in pairwise(prompts):
        assert first != second
        assert sorted(first.splitlines()) == sorted(second.splitlines())


def test_long_files_omit_overlapping_passages(tmp_path):
    words = [f"word{index}" for index in range(30_000)]
    passages = [" ".join(words[start : start + 200]) for start in range(0, len(words), 100)]
    path = tmp_path / "cases.jsonl"
    path.write_text(json.dumps({"passages": passages, "question": "Why?"}))
    file_words = " ".join(load_texts(path).long_files.values()).split()
    assert file_words == words[: len(file_words)]


def test_source_files_are_shortened_only_as_much_as_the_model_needs():
    texts = load_texts(None)

    def fit_row(max_model_len):
        model = WorkloadModel("model", load_smol_tokenizer(), max_model_len, 2**30)
        fitted = fit_workload("edit-code", texts, model, 0, has_replies=False)
        max_num_tokens = max(len(request.prompt) for request in fitted.requests)
        return fitted, max_num_tokens, format_notes(model, texts, [fitted])

    fitted, num_tokens, notes = fit_row(8192)
    assert fitted.workload == make_workload("edit-code")
    assert "edit-code" not in notes
    _, num_fitted_tokens, notes = fit_row(num_tokens)
    assert num_fitted_tokens < num_tokens
    assert "edit-code has the first 80%" in notes
    with pytest.raises(ConfigError, match="exceeds the model's 100 positions"):
        fit_row(100)


def test_bad_arguments_are_reported(tmp_path, capsys):
    path = tmp_path / "cases.jsonl"
    path.write_text(json.dumps({"passages": ["One passage."], "question": "Why?"}))
    for arguments, expected in [
        (["rags"], "'rags'"),
        (["--cases", str(path)], "fill 0 files"),
        (["--model", str(tmp_path)], "--model: "),
        (["--kv-cache-gib", "0"], "must be positive"),
    ]:
        with pytest.raises(SystemExit):
            main(arguments)
        assert expected in capsys.readouterr().err


@pytest.mark.vllm
@pytest.mark.official
def test_table_counts_the_engine_tokens(capsys):
    (row,) = run_benchmark(capsys, "edit-code").values()
    shares = [int(row[column][:-1]) for column in ("Minimum", "Matched", "With prefix")]
    assert shares == sorted(shares)
    assert shares[1] > 40
    # Each file is sent once, and a matched token is the only kind that can be saved.
    assert 1 - shares[1] / 100 < float(row["Request path"]) < 1
    assert float(row["Lower bound"]) == pytest.approx(
        1 - int(row["Repeated"][:-1]) / 100, abs=0.011
    )
    assert float(row["Warming"]) > 0.9


@pytest.mark.vllm
@pytest.mark.official
@pytest.mark.matrix  # it needs the dependency group `frameworks`
def test_splitter_rows(capsys):
    rows = run_benchmark(capsys, "langchain-corpus", "llamaindex-corpus")
    assert [int(row["Repeated"][:-1]) > 80 for row in rows.values()] == [True, True]


@pytest.mark.vllm
@pytest.mark.official
def test_a_generated_reply_is_prefix_cached_and_its_decode_steps_are_not_counted(tmp_path):
    prompt, reply = random_token_ids(100, 0), random_token_ids(70, 1)
    requests = [TokenizedRequest(prompt, reply), TokenizedRequest(prompt + reply + prompt[:10], [])]
    with start_workload_engine(save_workload_model(tmp_path), quality=None) as engine:
        replay = replay_requests(engine, requests, {})
    assert [response.num_cached_tokens for response in replay.responses] == [0, 160]
    assert replay.counts.total == 100 + 20
