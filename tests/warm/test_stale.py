"""Which earlier documents a run removes. The target stores every prompt and has no model."""

import io
import json
import sys

import pytest

from kvblend.usage import DocumentStatus, Usage
from kvblend.warm.checkpoint import Checkpoint
from kvblend.warm.corpus import Corpus
from kvblend.warm.sources import STDIN, Source
from kvblend.warm.warmer import Warmer

TEXT = "Sixteen bytes or more of {}"


class FakeTarget:
    max_model_len = 100

    def __init__(self):
        self.texts_by_name = {}

    def tokenize(self, text):
        return list(text.encode())

    def send_prompts(self, requests):
        counts = {"prompt_tokens": 1, "matched_tokens": 0, "recomputed_tokens": 0}
        return [Usage(**counts, **self._handle_request(*request)) for request in requests]

    def _handle_request(self, token_ids, options):
        if options.store:
            if b"rejected" in bytes(token_ids):
                return {"error": "disk full"}
            self.texts_by_name[options.name] = bytes(token_ids).hex()
            return {"document": self.texts_by_name[options.name]}
        if options.check:
            ids = map(self.texts_by_name.get, options.check)
            return {"documents": [DocumentStatus(each, ["disk"], []) for each in ids]}
        for name in options.delete or ():
            assert options.delete_scope == "model"
            del self.texts_by_name[name]
        names = sorted(n for n in self.texts_by_name if n.startswith(options.list_prefix or "\0"))
        return {"names": [name for name in names if name > (options.list_after or "")][:2]}


def format_rows(*row_ids, field="text"):
    return "".join(json.dumps({"id": i, field: TEXT.format(i)}) + "\n" for i in row_ids)


@pytest.fixture
def run_warm(tmp_path, monkeypatch):
    """Returns the names that the run removed, and its count of kept documents."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)
    target = FakeTarget()

    def store_source(path="docs", name=None, field="text"):
        previous_names = set(target.texts_by_name)
        warmer = Warmer(target, Checkpoint("run"), lambda _: None, "both", 4)
        source = Source(path if path == STDIN else tmp_path / path, name)
        warmer.store_corpus(Corpus([source], field), lambda: None)
        removed = previous_names - target.texts_by_name.keys()
        return {name.removeprefix(f"{tmp_path}/docs/") for name in removed}, warmer.summary.kept

    (tmp_path / "docs" / "sub").mkdir(parents=True)
    (tmp_path / "docs" / "a.md").write_text(TEXT.format("a") * 5)
    (tmp_path / "docs" / "sub" / "b.md").write_text(TEXT.format("b"))
    (tmp_path / "docs" / "rows.jsonl").write_text(format_rows(1, 2))
    store_source()
    return store_source


@pytest.mark.parametrize(
    ("file_name", "content", "expected_removed", "expected_num_kept"),
    [
        ("a.md", None, {"a.md", "a.md##2"}, 0),
        ("a.md", TEXT, {"a.md##2"}, 0),
        ("a.md", "Short.", {"a.md", "a.md##2"}, 0),
        ("a.md", "\n", set(), 1),
        ("a.md", "\0", set(), 1),
        ("a.md", TEXT.format("rejected"), set(), 1),
        ("sub/b.md", None, {"sub/b.md"}, 0),
        ("rows.jsonl", format_rows(3, 2), {"rows.jsonl#1"}, 0),
        ("rows.jsonl", format_rows(1, 2)[:-9], set(), 1),
        ("rows.jsonl", format_rows(1, "rejected"), set(), 1),
        ("rows.jsonl", format_rows(1, 2, field="body"), set(), 2),
        ("rows.jsonl", "[]", set(), 2),
    ],
)
def test_only_a_complete_read_removes_documents(
    run_warm, tmp_path, file_name, content, expected_removed, expected_num_kept
):
    (path := tmp_path / "docs" / file_name).unlink()
    if content is not None:
        path.write_text(content)
    assert run_warm() == (expected_removed, expected_num_kept)


def test_an_empty_directory_or_a_broken_link_removes_nothing(run_warm, tmp_path):
    (tmp_path / "docs" / "sub").rename("sub")
    (tmp_path / "docs" / "sub").symlink_to("unmounted")
    assert run_warm() == (set(), 1)
    (tmp_path / "docs").rename("moved")
    (tmp_path / "docs").mkdir()
    assert run_warm() == (set(), 4)


def test_documents_of_other_sources_stay(run_warm, tmp_path):
    for file_name in ("docs/.hidden.md", "docs/code.py", "docs2.md"):
        (tmp_path / file_name).write_text(TEXT)
        run_warm(file_name)
        (tmp_path / file_name).unlink()
    (tmp_path / "docs" / "rows.jsonl").write_text(format_rows(3, field="body") + format_rows(1, 2))
    run_warm("docs/rows.jsonl", field="body")
    (tmp_path / "docs" / "rows.jsonl").write_text(format_rows(1, 2))
    assert run_warm() == (set(), 0)


def test_a_named_corpus_can_move(run_warm, tmp_path):
    run_warm(name="manual")
    (tmp_path / "docs").rename("moved")
    (tmp_path / "moved" / "sub" / "b.md").unlink()
    assert run_warm("moved", name="manual") == ({"manual/sub/b.md"}, 0)


def test_a_stream_removes_no_row(run_warm, monkeypatch):
    for rows in (format_rows(1, 2), format_rows(1)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(rows.encode())))
        assert run_warm(STDIN, name="faq") == (set(), 0)
