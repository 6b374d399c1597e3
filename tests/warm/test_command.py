"""`kvblend warm` against a real server. Each test uses a separate tenant."""

import json
from contextlib import closing
from pathlib import Path
from uuid import uuid4

import pytest
from typer.testing import CliRunner

from kvblend.chunk import get_tenant_id
from kvblend.cli import app
from kvblend.clients.server import Client
from kvblend.config import Options, Settings
from kvblend.store.entries import ChunkFilter
from kvblend.store.tiers.factory import open_tiers
from kvblend.warm.checkpoint import Checkpoint
from kvblend.warm.corpus import Corpus
from kvblend.warm.sources import Source
from kvblend.warm.targets import ServerTarget
from kvblend.warm.warmer import Warmer
from tests.cli.helpers import run_kvblend
from tests.utils.servers import find_free_port
from tests.utils.wait import wait_until

CORPUS_DIRECTORY = Path(__file__).parents[2] / "examples" / "corpus"
TEXTS = [path.read_text("utf-8").split("\n\n")[1] for path in sorted(CORPUS_DIRECTORY.glob("*.md"))]
SHORT_TEXTS = [" ".join(text.split()[:24]) for text in TEXTS]
NON_LATIN_TEXT = "Маяк стоит на мысе.\nЕго свет виден издалека.\n\n灯台は岬に立っている。\n"  # noqa: RUF001


@pytest.fixture(autouse=True)
def checkpoint_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path / ".cache" / "kvblend-warm"


@pytest.fixture
def cache_salt(request):
    return request.node.name


@pytest.fixture
def run_warm(server, cache_salt):
    def invoke_command(*arguments):
        common_flags = ["--url", server.url, "--cache-salt", cache_salt, "--json"]
        result = CliRunner().invoke(app, ["warm", *map(str, arguments), *common_flags])
        return result, json.loads(result.stdout)

    return invoke_command


@pytest.fixture
def run_store(server, cache_salt):
    def invoke_command(*arguments):
        flags = ["--disk-path", server.disk_path, "--tenant", cache_salt]
        result = run_kvblend("store", *arguments, *flags)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke_command


def write_rows(path, texts_by_id):
    rows = ({"id": row_id, "text": text} for row_id, text in texts_by_id.items())
    path.write_text("\n".join(map(json.dumps, rows)))


def is_stored(server, text, cache_salt):
    """Whether the engine finds a chunk in `text`, which may be too short to be blended."""
    prompt = f"{uuid4().hex[:6]}\n\n{text}\n\nWhat is this text about, in a few words?"
    usage = Client(server.url).complete(server.model, prompt, Options(), cache_salt).usage
    return usage.reason != "no_match"


def get_matched_ratio(server, text, cache_salt):
    prompt = f"Read this first.\n\n{text}\n\nQuestion: what is it about?\nAnswer:"
    options = Options(selector="none", recompute_ratio=0)
    usage = Client(server.url).complete(server.model, prompt, options, cache_salt).usage
    return usage.matched_tokens / usage.prompt_tokens


@pytest.mark.vllm
def test_valid_documents_of_a_mixed_directory_are_reused(server, run_warm, cache_salt, tmp_path):
    text = TEXTS[0].replace(". ", ".\n\n") + "\n" + NON_LATIN_TEXT
    crlf_text = text.replace("\n", "\r\n")
    (tmp_path / "a.md").write_bytes(f"\ufeff{crlf_text}".encode())
    (tmp_path / "b.txt").write_bytes(b"\xff")
    lines = [json.dumps({"text": document}) for document in (TEXTS[1], TEXTS[1], "Short.", " ")]
    (tmp_path / "c.jsonl").write_text("\n".join(["{", *lines]))
    result, summary = run_warm(tmp_path)
    assert result.exit_code == 1
    assert "b.txt: not UTF-8" in result.stderr
    assert "c.jsonl, line 1: not JSON" in result.stderr
    assert summary["skipped"] == {"unreadable": 2, "duplicate": 1, "empty": 1, "too short": 1}
    assert summary["documents"] == 2
    assert summary["bytes"] > summary["tokens"] > 300
    assert get_matched_ratio(server, text, cache_salt) > 0.8
    assert get_matched_ratio(server, crlf_text, cache_salt) > 0.8
    assert get_matched_ratio(server, text, "another tenant") == 0


@pytest.mark.vllm
def test_a_paragraph_of_a_file_matches(server, run_warm, run_store, cache_salt, tmp_path):
    (tmp_path / "a.md").write_text("\n\n".join(SHORT_TEXTS[:4]))
    _, whole_summary = run_warm(tmp_path, "--no-excerpts")
    assert not is_stored(server, SHORT_TEXTS[1], cache_salt)
    result, summary = run_warm(tmp_path)
    assert (result.exit_code, summary["replaced"], summary["evicted_excerpts"]) == (0, 0, 0)
    assert summary["tokens"] == whole_summary["tokens"]
    assert summary["bytes"] > 1.5 * whole_summary["bytes"]
    assert is_stored(server, SHORT_TEXTS[2], cache_salt)

    warmer = Warmer(
        ServerTarget(Client(server.url), None, cache_salt, 1),
        Checkpoint("run"),
        pytest.fail,
        "both",
        4,
    )
    with closing(open_tiers(Settings(disk_path=str(server.disk_path)))[0]) as tier:
        entries = tier.select(ChunkFilter(tenant=get_tenant_id(cache_salt)))
        excerpt_key = min(entries, key=lambda entry: entry.nbytes).key
        warmer.store_corpus(Corpus([Source(tmp_path)]), lambda: tier.remove([excerpt_key]))
    assert (warmer.summary.evicted, warmer.summary.evicted_excerpts) == (0, 1)
    assert "1 of 2 excerpt chunks" in run_store("list")
    for excerpts, expected_tiers in [(None, ["disk"]), (True, [])]:
        options = Options(check=(str(tmp_path / "a.md"),), excerpts=excerpts)
        usage = Client(server.url).complete(server.model, [0], options, cache_salt).usage
        assert usage.documents[0].tiers == expected_tiers


@pytest.mark.vllm
def test_a_document_longer_than_the_context_is_split(server, cache_salt, tmp_path):
    target = ServerTarget(Client(server.url), None, cache_salt, 4)
    target.max_model_len = 100  # the real context would take minutes to fill
    warmer = Warmer(target, Checkpoint("run"), pytest.fail, "both", 4)
    text = "\n\n".join(TEXTS[:2])
    (tmp_path / "long.txt").write_text(text)
    warmer.store_corpus(Corpus([Source(tmp_path / "long.txt")]), lambda: None)
    assert warmer.summary.documents == 1
    assert warmer.summary.tokens > 0.9 * len(target.tokenize(text))
    assert get_matched_ratio(server, text, cache_salt) > 0.8


@pytest.mark.vllm
@pytest.mark.parametrize("is_lost", [False, True])
def test_an_interrupted_run_resumes(run_warm, checkpoint_directory, tmp_path, monkeypatch, is_lost):
    for index, text in enumerate(TEXTS[2:4]):
        (tmp_path / f"{index}.txt").write_text(text[:200])
    send_prompts, sent_batches = ServerTarget.send_prompts, []

    def send_first_batch_only(target, requests):
        if any(options.store for _, options in requests):
            if sent_batches:
                raise KeyboardInterrupt
            sent_batches.append(requests)
            if is_lost:  # the server will not have it, as after a restart
                target._cache_salt = "other tenant"
        return send_prompts(target, requests)

    with monkeypatch.context() as patch:
        patch.setattr(ServerTarget, "send_prompts", send_first_batch_only)
        result, summary = run_warm(tmp_path, "--batch-size", 1)
    assert (result.exit_code, summary["documents"]) == (130, 1)
    result, summary = run_warm(tmp_path)
    assert result.exit_code == 0
    assert (summary["resumed"], summary["documents"]) == ((0, 2) if is_lost else (1, 1))
    assert not list(checkpoint_directory.iterdir())


@pytest.mark.vllm
def test_a_second_run_updates_the_store(server, run_warm, run_store, cache_salt, tmp_path):
    edited, renamed, removed, row, removed_row, new_text = SHORT_TEXTS[:6]
    for directory in ("docs", "docs2"):
        (tmp_path / directory).mkdir()
        write_rows(tmp_path / directory / "rows.jsonl", {1: row, 2: removed_row})
    docs = tmp_path / "docs"
    (docs / "a.md").write_bytes(edited.replace(" ", "\r\n", 1).encode())
    (docs / "b.rst").write_text(renamed)
    (docs / "c.md").write_text(removed)
    assert run_warm(docs, tmp_path / "docs2")[0].exit_code == 0
    run_store("pin", "--file", docs / "a.md")

    (docs / "a.md").write_text(new_text)
    (docs / "b.rst").rename(docs / "d.rst")
    (docs / "c.md").unlink()
    write_rows(docs / "rows.jsonl", {1: row})
    result, summary = run_warm(docs)
    assert result.exit_code == 0, result.output
    assert [summary[key] for key in ("replaced", "unchanged", "removed")] == [1, 1, 3]
    rows = [json.loads(line) for line in run_store("list", "--json").splitlines()]
    assert {row["name"].removeprefix(f"{tmp_path}/"): row["pinned"] for row in rows} == {
        "docs/a.md": 1,
        **dict.fromkeys(["docs/d.rst", "docs/rows.jsonl#1"], 0),
        **dict.fromkeys(["docs2/rows.jsonl#1", "docs2/rows.jsonl#2"], 0),
    }
    assert not any(row["missing_chunks"] for row in rows)
    wait_until(lambda: not is_stored(server, f"{edited} {removed}", cache_salt))

    run_store("delete", "--file", docs / "a.md")
    (docs / "rows.jsonl").write_text("")
    result, summary = run_warm(docs)
    assert (result.exit_code, summary["kept"], summary["removed"]) == (1, 1, 0)
    assert (summary["documents"], summary["unchanged"]) == (2, 1)
    assert is_stored(server, new_text, cache_salt) and is_stored(server, renamed, cache_salt)


@pytest.mark.vllm
def test_documents_that_are_evicted_during_the_run_fail_it(
    server, run_warm, cache_salt, tmp_path, monkeypatch
):
    write_rows(tmp_path / "rows.jsonl", dict(enumerate(SHORT_TEXTS[:2])))
    send_prompts = ServerTarget.send_prompts

    def evict_before_each_store(target, requests):
        if any(options.store for _, options in requests):
            (tier,) = open_tiers(Settings(disk_path=server.disk_path))
            with closing(tier):
                entries = tier.select(ChunkFilter(tenant=get_tenant_id(cache_salt)))
                tier.remove([entry.key for entry in entries])
        return send_prompts(target, requests)

    monkeypatch.setattr(ServerTarget, "send_prompts", evict_before_each_store)
    result, summary = run_warm(tmp_path / "rows.jsonl", "--batch-size", 1)
    assert (result.exit_code, summary["evicted"]) == (1, 1)
    assert "1 of 2 documents were evicted" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["missing"], "missing: no such file"),
        ([".", "--offline", "--model", "model"], "a shared tier"),
        ([".", "--set", "disk_path=chunks"], "need --offline"),
        ([".", "--tenant", ""], "is empty"),
        ([""], "is empty"),
        (["/"], "root directory"),
        ([".", "..", "--name", "a"], "one source"),
        (["."], "cannot reach"),
    ],
)
def test_an_error_is_one_line(tmp_path, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    url = f"http://127.0.0.1:{find_free_port()}"
    result = CliRunner().invoke(app, ["warm", *arguments, "--url", url])
    assert result.exit_code == 1
    assert expected_message in result.stderr
    assert result.stderr.count("\n") == 1
