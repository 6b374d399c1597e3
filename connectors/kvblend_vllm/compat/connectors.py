"""vLLM's connector classes."""

from typing import Any

from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

CONNECTOR_NAME = "KVBlendConnector"
_LOAD_ONLY_CONNECTORS = ("DecodeBenchConnector",)


def list_connector_types(config: VllmConfig) -> list[type]:
    """The classes that vLLM instantiates, with each `MultiConnector` replaced by its children."""
    return _list_leaf_types(config.kv_transfer_config)


def _list_leaf_types(transfer_config: KVTransferConfig) -> list[type]:
    connector_type = KVConnectorFactory.get_connector_class(transfer_config)
    if connector_type is not MultiConnector:  # a subclass can do more than delegate
        return [connector_type]
    children = transfer_config.kv_connector_extra_config["connectors"]
    return [leaf for child in children for leaf in _list_leaf_types(KVTransferConfig(**child))]


def is_builtin_load_only(connector_type: type) -> bool:
    """Whether this is one of vLLM's connectors that never read the KV cache."""
    get_type = KVConnectorFactory.get_connector_class_by_name
    return any(connector_type is get_type(name) for name in _LOAD_ONLY_CONNECTORS)


def has_handshake(connector_type: Any) -> bool:
    """Whether the connector publishes metadata with which other engines reach its KV cache."""
    return connector_type.get_handshake_metadata is not KVConnectorBase_V1.get_handshake_metadata
