"""kvblend beside another connector, under vLLM's `MultiConnector`."""

from types import SimpleNamespace

import pytest

from kvblend.errors import UnsupportedError
from tests.connectors.vllm.helpers import A, B, make_prompt
from tests.utils.engines import assert_same_output, make_transfer_config, start_offline_engine

pytestmark = pytest.mark.vllm


def make_sibling_config(name="LoadOnlyConnector"):
    module_path = "tests.connectors.vllm.sibling_connectors"
    return make_builtin_config(name) | {"kv_connector_module_path": module_path}


def make_builtin_config(name, **settings):
    return make_transfer_config(**settings) | {"kv_connector": name}


def make_multi_config(*connectors):
    return make_builtin_config("MultiConnector", connectors=list(connectors))


def start_engine(model, *connectors):
    return start_offline_engine(model, kv_transfer_config=make_multi_config(*connectors))


def check_connectors(transfer_config, pp_size=1):
    from vllm.config import KVTransferConfig

    from kvblend_vllm import register
    from kvblend_vllm.validation import check_sibling_connectors

    register()
    check_sibling_connectors(
        SimpleNamespace(
            kv_transfer_config=KVTransferConfig(**transfer_config),
            parallel_config=SimpleNamespace(pipeline_parallel_size=pp_size),
        )
    )


def test_kvblend_blends_as_the_first_connector(tiny_model):
    from kvblend_vllm.offline.token_counter import TokenCounter

    with start_engine(
        tiny_model, make_transfer_config(learn=False), make_sibling_config()
    ) as engine:
        engine.store([A, B])
        counter = TokenCounter(engine.llm)
        reply = engine.generate(make_prompt(B, A), recompute_ratio=1)
        assert counter.take_counts().request_path > reply.usage["matched_tokens"] > 380
        assert_same_output(reply, engine.generate(make_prompt(B, A), enabled=False))


def test_the_reason_says_when_an_earlier_connector_supplied_the_kv(tiny_model):
    with start_engine(
        tiny_model, make_sibling_config(), make_transfer_config(learn=False)
    ) as engine:
        engine.store([A, B])
        reply = engine.generate(make_prompt(B, A), recompute_ratio=1)
    assert (reply.usage["reason"], reply.usage["matched_tokens"]) == ("other_connector", 0)


def test_a_nested_connector_that_saves_blocks_stops_start_up(tiny_model, tmp_path):
    sibling = make_builtin_config("ExampleConnector", shared_storage_path=str(tmp_path))
    with (
        pytest.raises(UnsupportedError, match="ExampleConnector"),
        start_engine(tiny_model, make_transfer_config(), make_multi_config(sibling)),
    ):
        pass


@pytest.mark.parametrize(
    "sibling",
    [
        make_builtin_config("OffloadingConnector"),
        make_builtin_config("NixlConnector"),
        make_builtin_config("NixlConnector") | {"kv_role": "kv_consumer"},
        make_sibling_config("UndeclaredConnector"),
        make_sibling_config("HandshakeConnector"),
        make_sibling_config("DecodeBenchConnector"),
        make_sibling_config("CustomMultiConnector"),
    ],
    ids=lambda sibling: f"{sibling['kv_connector']}-{sibling['kv_role']}",
)
def test_a_connector_that_may_export_kv_is_refused_at_any_depth(sibling):
    kvblend = make_transfer_config()
    for connectors in [
        (kvblend, sibling),
        (make_multi_config(kvblend), make_multi_config(sibling)),
    ]:
        with pytest.raises(UnsupportedError, match="could save or send blended blocks"):
            check_connectors(make_multi_config(*connectors))


def test_load_only_connectors_are_allowed_and_a_second_kvblend_is_not():
    kvblend = make_transfer_config() | {"kv_role": "kv_consumer"}
    siblings = make_multi_config(make_sibling_config(), make_builtin_config("DecodeBenchConnector"))
    check_connectors(kvblend)
    check_connectors(make_multi_config(kvblend, siblings))
    with pytest.raises(UnsupportedError, match="pipeline parallelism and another connector"):
        check_connectors(make_multi_config(kvblend, siblings), pp_size=2)
    with pytest.raises(UnsupportedError, match="more than one"):
        check_connectors(make_multi_config(kvblend, make_multi_config(kvblend)))
