"""The selectors of `kvblend store`, and empty arguments in every command."""

import json
import time
from contextlib import closing

import pytest
from typer import Exit
from typer.main import get_command
from typer.testing import CliRunner

from kvblend.chunk import get_tenant_id
from kvblend.cli import app
from kvblend.config import Settings
from kvblend.store.documents.types import Document
from kvblend.store.tiers.factory import open_tiers
from tests.cli.helpers import run_kvblend
from tests.utils.samples import make_chunk_info, make_record

HEX_SALT = "ab" * 32  # as `openssl rand -hex 32` prints
# The name and the `cache_salt` of each document. The index is the seed of its chunk.
DOCUMENTS = [
    ("ROOT/docs/a.md", None),
    ("ROOT/docs/a.md##2", None),
    ("ROOT/docs/rows.jsonl#7", None),
    ("ROOT/docs/rows.jsonl#8", None),
    ("ROOT/docs2/rows.jsonl#7", None),
    ("manual/a.md", None),
    ("faq", "acme"),
    ("faq", HEX_SALT),
    (None, HEX_SALT),
]
SEEDS = {make_chunk_info(seed).document: seed for seed in range(len(DOCUMENTS))}


@pytest.fixture
def run_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tier,) = open_tiers(Settings(disk_path="chunks"))
    with closing(tier):
        for seed, (name, cache_salt) in enumerate(DOCUMENTS):
            record = make_record(seed, tenant=get_tenant_id(cache_salt))
            tier.put(record)
            stored_name = name and name.replace("ROOT", str(tmp_path))
            tier.documents.save(Document.from_chunks([record.info], stored_name, 1, time.time()))
    return lambda command, *flags: run_kvblend("store", command, "--disk-path", "chunks", *flags)


def list_seeds(run_store, *flags, is_pinned=False):
    rows = map(json.loads, run_store("list", "--json", *flags).stdout.splitlines())
    return {SEEDS[row["document"]] for row in rows if row["pinned"] or not is_pinned}


@pytest.mark.parametrize(
    ("arguments", "expected_seeds"),
    [
        ("--file docs/a.md", {0, 1}),
        ("--file docs2/../docs", {0, 1, 2, 3}),
        ("--file docs/a.md --file docs2", {0, 1, 4}),
        ("--name ROOT/docs/a.md", {0, 1}),
        ("--name 8", {3}),
        ("--name 7 --file docs2/rows.jsonl", {4}),
        ("--name manual/", {5}),
        ("--name faq --tenant acme", {6}),
        (f"--tenant {HEX_SALT}", {7, 8}),
        (f"--tenant {get_tenant_id(HEX_SALT)}", {7, 8}),
        (f"--tenant-id {get_tenant_id('acme')}", {6}),
        (f"--document {make_chunk_info(1).document[:8]}", {0, 1}),
        (
            f"--document {make_chunk_info(8).document} --document {make_chunk_info(6).document}",
            {6, 8},
        ),
    ],
)
def test_a_selector_means_the_same_in_every_command(run_store, tmp_path, arguments, expected_seeds):
    flags = arguments.replace("ROOT", str(tmp_path)).split()
    assert list_seeds(run_store, *flags) == expected_seeds
    assert run_store("pin", *flags).exit_code == 0
    assert list_seeds(run_store, is_pinned=True) == expected_seeds
    assert run_store("delete", *flags).exit_code == 0
    assert list_seeds(run_store) == set(SEEDS.values()) - expected_seeds
    for command in ("list", "pin", "delete"):
        result = run_store(command, *flags)
        assert (result.exit_code, "no document matches" in result.stderr) == (1, True)
        assert HEX_SALT not in result.output


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--name 7", "is ambiguous"),
        ("--name faq", "several tenants"),
        ("--name a.md", "similar names"),
        ("--file /", "root directory"),
        ("--name /", "no document matches"),
        (f"--model {'0' * 64}", "no document matches --model"),
        (f"--cache-salt {get_tenant_id('acme')}", "no document matches --cache-salt"),
        ("--tenant a --tenant acme", "takes one value"),
    ],
)
def test_an_unclear_selector_changes_nothing(run_store, arguments, expected_message):
    for command in ("pin", "delete"):
        result = run_store(command, *arguments.split())
        assert (result.exit_code, expected_message in result.stderr) == (1, True)
    assert list_seeds(run_store) == set(SEEDS.values())
    assert not list_seeds(run_store, is_pinned=True)


def test_one_unmatched_value_fails_the_command(run_store):
    result = run_store("delete", "--name", "8", "--name", "typo")
    assert (result.exit_code, result.stderr) == (1, "no document matches --name typo\n")
    assert list_seeds(run_store) == set(SEEDS.values()) - {3}


def test_pinning_an_evicted_document_fails(run_store):
    (tier,) = open_tiers(Settings(disk_path="chunks"))
    with closing(tier):
        tier.remove([make_chunk_info(3).key])
    assert "1 evicted" in run_store("list", "--name", "8").stdout
    result = run_store("pin", "--name", "8")
    assert (result.exit_code, "store them again" in result.stderr) == (1, True)


@pytest.mark.parametrize("value", ["", " "])
def test_every_empty_argument_is_refused(value):
    commands = dict(get_command(app).commands)
    commands |= {f"store {name}": each for name, each in commands.pop("store").commands.items()}
    for name, command in commands.items():
        for parameter in command.params:
            if getattr(parameter, "is_flag", False) or parameter.name in ("instruction", "api_key"):
                continue
            flags = parameter.opts[:1] if parameter.param_type_name == "option" else []
            with pytest.raises(Exit, check=lambda error: error.exit_code == 1):
                command.make_context(name, [*flags, value])


def test_an_empty_salt_or_variable_deletes_nothing(run_store):
    assert "--cache-salt is empty" in run_store("delete", "--cache-salt", "").stderr
    arguments = ["store", "delete", "--disk-path", "chunks", "--all"]
    result = CliRunner().invoke(app, arguments, env={"KVBLEND_REDIS_URL": ""})
    assert (result.exit_code, "KVBLEND_REDIS_URL is empty" in result.stderr) == (1, True)
    assert list_seeds(run_store) == set(SEEDS.values())


def test_the_service_refuses_an_empty_token(tmp_path):
    arguments = ["serve", "--port", "0", "--disk-path", str(tmp_path), "--tls-key", "key.pem"]
    result = CliRunner().invoke(app, arguments, env={"KVBLEND_STORE_TOKEN": ""})
    assert "KVBLEND_STORE_TOKEN is empty" in result.stderr
