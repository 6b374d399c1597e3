"""kvblend as a plugin of stock vLLM."""

from contextlib import suppress


def register() -> None:
    """vLLM calls this in every process, and in some more than once."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvblend_vllm.arguments import check_engine_arguments
    from kvblend_vllm.redaction import install_redaction

    install_redaction()
    check_engine_arguments()
    with suppress(ValueError):  # the name is already registered
        KVConnectorFactory.register_connector(
            "KVBlendConnector", "kvblend_vllm.connector", "KVBlendConnector"
        )
