"""Third-party connectors to list beside kvblend. They start on any platform."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

_MIN_PROMPT_TOKENS, _NUM_CLAIMED_TOKENS = 400, 128


def _do_nothing(*args, **kwargs):
    pass


class LoadOnlyConnector(KVConnectorBase_V1):
    """Claims the start of a long prompt that asks for blending, and writes nothing to it."""

    exports_kv_blocks = False

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _do_nothing
    update_state_after_alloc = _do_nothing

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_enabled = request.kv_transfer_params["kvblend"].get("enabled", True)
        is_hit = is_enabled and request.num_tokens >= _MIN_PROMPT_TOKENS and not num_computed_tokens
        return _NUM_CLAIMED_TOKENS if is_hit else 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()


class UndeclaredConnector(LoadOnlyConnector):
    pass


class DecodeBenchConnector(LoadOnlyConnector):
    """It has only the name of an allowed connector."""


class HandshakeConnector(LoadOnlyConnector):
    exports_kv_blocks = False
    get_handshake_metadata = _do_nothing


class CustomMultiConnector(MultiConnector):
    pass
