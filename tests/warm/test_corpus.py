import io
import json
import os
import sys
from pathlib import Path

import pytest

from kvblend.chunk import compute_digest
from kvblend.warm import corpus
from kvblend.warm.corpus import Corpus, Document
from kvblend.warm.sources import STDIN, Source

ROWS = [{"id": 1, "text": "a"}, {"id": 2, "text": "b", "score": float("nan")}]


def read_corpus(*sources, field="text"):
    """Each document's text, and each skip's reason."""
    return [
        entry.text if isinstance(entry, Document) else entry.reason
        for entry in Corpus(list(map(Source, sources)), field)
    ]


def read_names(source, name=None, **arguments):
    return [entry.name for entry in Corpus([Source(source, name)], **arguments)]


def set_stdin(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_a_directory_is_read_in_order_and_unreadable_files_are_skipped(tmp_path):
    files = {
        "a.TXT": "\ufeffди\r\n\r\n二".encode(),
        "b.md": "é".encode("latin-1"),
        "c.md": "wide".encode("utf-16-le"),
        "d.pdf": b"%PDF",
        ".hidden.md": b"hidden",
        ".git/e.md": b"hidden",
        "deep/a.rst": b"Title\n=====",
        "deep/b.json": b'{"version": 1}',
        "deep/f.jsonl": b'{"text": "three"}',
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "e.md").symlink_to("nowhere")
    os.mkfifo(tmp_path / "f.txt")
    assert read_corpus(tmp_path / "missing.txt", tmp_path) == [
        *("unreadable", "ди\r\n\r\n二", "unreadable", "unreadable"),
        *("other file type", "unreadable", "other file type"),
        *("Title\n=====", "other file type", "three"),
    ]


def test_invalid_lines_are_skipped_with_their_location(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_DOCUMENT_BYTES", 10_000)
    lines = [
        '\ufeff{"text": "one\\r\\n\u2028"}'.encode(),
        b"",
        b'{"text": "cut',
        b'{"body": "x"}',
        b'{"text": "\xff"}',
        b'{"text": "\\ud83d"}',
        b'{"text": "%s"}' % (b"x" * 35_000),
        b'{"text": %s' % (b"[" * 100_000 + b"1"),
        b'{"text": null}',
        b'{"text": "two"}',
    ]
    (path := tmp_path / "a.jsonl").write_bytes(b"\r\n".join(lines))
    first, *skipped, last = Corpus([Source(path)])
    assert (first.text, last.text) == ("one\r\n\u2028", "two")
    assert [entry.location for entry in skipped] == [
        f"{path}, line {number}" for number in range(3, 10)
    ]
    assert "available keys: body" in skipped[1].error_message


@pytest.mark.parametrize(
    ("field", "expected_texts"),
    [("list", ["a", "b"]), ("ctxs.text", ["c", "d"]), ("a.b", ["e"]), ("ctxs", ["no such field"])],
)
def test_field_paths(tmp_path, field, expected_texts):
    record = {"list": ["a", "b"], "ctxs": [{"text": "c"}, {"text": "d"}], "a.b": "e"}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read_corpus(path, field=field) == expected_texts


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\n" + "\n".join(map(json.dumps, ROWS)),
        "\r".join(map(json.dumps, ROWS)),
        ",\n".join(map(json.dumps, ROWS)),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=0),
        '["a", "b"]',
        '"a"\n"b"\n',
    ],
)
def test_json_forms_give_the_same_documents_in_a_file_and_a_pipe(tmp_path, monkeypatch, text):
    (path := tmp_path / "a.json").write_bytes(text.encode())
    set_stdin(monkeypatch, text)
    assert read_corpus(path, STDIN) == ["a", "b"] * 2


@pytest.mark.parametrize(
    "text", ["\none\n\n{two}", "[A link](b)", "[1] A reference", "{{ title }}", '"Yes," he said.']
)
def test_other_input_is_one_text(tmp_path, monkeypatch, text):
    (path := tmp_path / "a.html").write_text(text)
    set_stdin(monkeypatch, text)
    assert read_corpus(path, STDIN) == [text] * 2


@pytest.mark.parametrize("text", [json.dumps(ROWS, indent=0)[:-2], "[{'text': 'a'}]"])
def test_an_invalid_array_is_one_error(monkeypatch, text):
    set_stdin(monkeypatch, text)
    assert read_corpus(STDIN) == ["unreadable"]


@pytest.mark.parametrize("first_line", ["// exported today", "```json", "Loading rows..."])
def test_a_line_before_piped_json_is_reported(monkeypatch, first_line):
    set_stdin(monkeypatch, f"{first_line}\n{json.dumps(ROWS)}\n")
    assert read_corpus(STDIN) == ["unreadable", "a", "b"]


def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json.dumps(ROWS[0]))
    entries = iter(Corpus([Source(path)]))
    next(entries)
    path.write_text("\n".join(map(json.dumps, ROWS)))
    assert "changed" in list(entries)[-1].error_message


def test_names_do_not_depend_on_how_the_path_is_spelled(tmp_path, monkeypatch):
    (directory := tmp_path / "corpus").mkdir()
    (tmp_path / "link").symlink_to(directory)
    (directory / "a#1\n.md").write_text("a")
    (directory / "b.json").write_text(json.dumps([{"id": 7.0, "text": "a"}, {"text": "b"}]))
    suffixes = ["/a%231%0A.md", "/b.json#7", f"/b.json#{compute_digest('b')[:16]}"]
    monkeypatch.chdir(directory)
    for path in (directory, tmp_path / "link", Path(), Path("../corpus")):
        assert read_names(path) == [f"{directory}{suffix}" for suffix in suffixes]
    assert read_names(Path("b.json"))[0] == f"{directory}/b.json#7"
    assert read_names(directory, "manual/") == [f"manual{suffix}" for suffix in suffixes]


def test_two_streams_share_names_only_on_request(monkeypatch):
    def read_name(text, **arguments):
        set_stdin(monkeypatch, json.dumps({"id": 1, "meta": {"key": "k"}, "text": text}))
        return read_names(STDIN, **arguments)[0]

    assert read_name("a") != read_name("b")
    assert read_name("a", id_field="meta.key") == "stdin#k"
    assert read_name("a", name="faq") == "faq#1"
    assert read_name("a", name="faq", field="meta.key") == "faq?meta.key#1"
