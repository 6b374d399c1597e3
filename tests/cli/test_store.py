"""`kvblend store` and the arguments of `kvblend serve`."""

import json
from contextlib import closing

import pytest

from kvblend.chunk import get_tenant_id
from kvblend.config import Settings
from kvblend.store.tiers.factory import open_tiers
from tests.cli.helpers import run_kvblend
from tests.utils.samples import make_chunk_info, make_record
from tests.utils.servers import Redis, Service


def get_json_rows(*arguments):
    output = run_kvblend("store", *arguments, "--json").stdout
    return [json.loads(line) for line in output.splitlines()]


def test_list_pin_and_delete_on_every_tier_at_once(tmp_path):
    with Redis(tmp_path) as redis, Service(tmp_path / "service") as service:
        raw_settings = {
            "disk_path": str(tmp_path),
            "redis_url": redis.url,
            "store_url": service.url,
        }
        for tier in open_tiers(Settings(**raw_settings)):
            with closing(tier):
                for record in (
                    make_record(1),
                    make_record(1, tp_rank=1),
                    make_record(2, tenant=get_tenant_id("acme")),
                ):
                    tier.put(record)
        tier_flags = [f"--{name.replace('_', '-')}={value}" for name, value in raw_settings.items()]
        document_flags = ["--document", make_chunk_info(1).document]

        def get_tier_messages(*arguments):
            return [
                line.split(": ")[1] for line in run_kvblend("store", *arguments).stdout.splitlines()
            ]

        assert (
            get_tier_messages("pin", *tier_flags, *document_flags)
            == ["pinned 1 documents, 2 chunks"] * 3
        )
        rows = get_json_rows("list", *tier_flags, *document_flags)
        assert [row["tier"] for row in rows] == ["disk", "redis", "service"]
        assert {(row["chunks"], row["tokens"], row["pinned"]) for row in rows} == {(2, 16, 2)}
        output = run_kvblend("store", "list", *tier_flags).stdout
        assert output.count(make_chunk_info(2).document) == 3
        messages = get_tier_messages("pin", *tier_flags, "--all", "--undo")
        assert messages == ["unpinned 2 documents, 3 chunks"] * 3
        messages = get_tier_messages("delete", *tier_flags, "--cache-salt", "acme")
        assert messages == ["deleted 1 documents, 1 chunks"] * 3
        rows = get_json_rows("stats", *tier_flags)
        assert {(row["chunks"], row["pinned"]) for row in rows} == {(2, 0)}

        redis.kill()
        result = run_kvblend("store", "delete", *tier_flags, *document_flags)
        assert result.exit_code == 1
        assert result.stderr.startswith("redis: ")
        assert result.stdout.splitlines() == [
            f"{name}: deleted 1 documents, 2 chunks" for name in ("disk", "service")
        ]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("store list", "--disk-path"),
        ("store list --disk-path TMP_PATH/typo", "no store"),
        ("store list --redis-url nonsense", "redis_url"),
        ("store delete --disk-path TMP_PATH", "--all"),
        ("store delete --disk-path TMP_PATH --all --cache-salt acme", "--all"),
        ("store delete --disk-path TMP_PATH --document report.txt", "hexadecimal"),
        ("serve --port 0 --disk-path TMP_PATH --tls-cert TMP_PATH/none.pem", "--tls-cert"),
        ("serve --port 0 --disk-path TMP_PATH --redis-url nonsense", "redis_url"),
        ("serve --port 0 --disk-path TMP_PATH --ram-gib nan", "above 0"),
    ],
)
def test_invalid_arguments_are_reported_and_change_nothing(arguments, expected_message, tmp_path):
    result = run_kvblend(*(word.replace("TMP_PATH", str(tmp_path)) for word in arguments.split()))
    assert result.exit_code
    assert expected_message in result.stderr
    assert not list(tmp_path.iterdir())
