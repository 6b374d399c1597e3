"""vLLM's connector interface. Each hook delegates to the scheduler's or the worker's part."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from kvblend.config import Settings, parse_config
from kvblend.host_memory import get_default_host_gib
from kvblend_vllm.compat.common import get_device_type, warn_if_untested
from kvblend_vllm.compat.worker import get_engine_config, is_in_worker
from kvblend_vllm.metadata import KVBlendConnectorMetadata, KVBlendWorkerMetadata
from kvblend_vllm.metrics import KVBlendConnectorStats, KVBlendPromMetrics
from kvblend_vllm.scheduler.scheduler import KVBlendConnectorScheduler
from kvblend_vllm.validation import check_config, check_sibling_connectors
from kvblend_vllm.worker.engine import VllmEngine
from kvblend_vllm.worker.memory_reservation import MEMORY_RESERVATION
from kvblend_vllm.worker.worker import KVBlendConnectorWorker

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request


class KVBlendConnector(KVConnectorBase_V1, SupportsHMA):
    # KV is written on the compute stream, and is sent to no other engine.
    has_unordered_loads = False
    requires_kv_delivery = False

    _scheduler: KVBlendConnectorScheduler
    _engine: VllmEngine
    _worker: KVBlendConnectorWorker

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        defaults = {"host_gib": get_default_host_gib(vllm_config.parallel_config.local_world_size)}
        raw_settings = self._kv_transfer_config.kv_connector_extra_config
        self._settings = parse_config(Settings, defaults | raw_settings)
        if self._kv_transfer_config.kv_role == "kv_consumer":
            self._settings = msgspec.structs.replace(self._settings, read_only=True)
        check_config(vllm_config)
        if role == KVConnectorRole.SCHEDULER:
            # vLLM's default fails a request whose load fails. It reads this after our constructor.
            self._kv_transfer_config.kv_load_failure_policy = "recompute"
            self._scheduler = KVBlendConnectorScheduler(
                vllm_config, self._settings, kv_cache_config
            )
            warn_if_untested()

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        # vLLM calls this while it builds its config, so an invalid setting fails before any
        # weights are loaded.
        parse_config(Settings, extra_config)
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        # The only hook that a worker calls before it measures free memory for an extensible cache.
        if is_in_worker():
            settings = parse_config(Settings, kv_transfer_config.kv_connector_extra_config)
            device = torch.device(get_device_type())
            MEMORY_RESERVATION.reserve(settings, device, get_engine_config())
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> KVBlendConnectorStats:
        return KVBlendConnectorStats(data or {})

    @classmethod
    def build_prom_metrics(cls, *args: Any, **kwargs: Any) -> KVBlendPromMetrics:
        return KVBlendPromMetrics(*args, **kwargs)

    def get_kv_connector_stats(self) -> KVBlendConnectorStats | None:
        is_scheduler = self.role == KVConnectorRole.SCHEDULER
        return self._scheduler.get_kv_connector_stats() if is_scheduler else None

    def shutdown(self) -> None:
        if hasattr(self, "_scheduler"):
            self._scheduler.shutdown()
        if hasattr(self, "_worker"):
            self._worker.shutdown()

    # In the scheduler

    @property
    def forward_token_totals(self) -> Mapping[str, int]:
        """The metric `forward_tokens` since start-up, by label value."""
        return self._scheduler.forward_token_totals

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._scheduler.bind_kv_cache_manager(kv_cache_manager)

    def on_new_request(self, request: Request) -> None:
        self._scheduler.on_new_request(request)

    def may_load_async(self, request: Request) -> bool:
        return self._scheduler.may_load_async(request)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        num_tokens = self._scheduler.get_num_new_matched_tokens(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)  # every blend is an asynchronous load

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        self._scheduler.update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> KVBlendConnectorMetadata:
        return self._scheduler.build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.update_connector_output(connector_output.kv_connector_worker_meta)

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.request_finished(request)

    def request_finished(
        self, request: Request, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        """`MultiConnector` calls this if another of its connectors lacks `SupportsHMA`."""
        return self.request_finished_all_groups(request, (block_ids,))

    def take_events(self) -> tuple[()]:
        self._scheduler.take_events()
        return ()

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_pending_push_work()

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.has_pending_block_frees()

    def reset_cache(self) -> bool:
        self._scheduler.reset_cache()
        return True

    # In each worker

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        check_sibling_connectors(get_engine_config())
        self._engine = VllmEngine(self._vllm_config, self._kv_cache_config)

    def get_handshake_metadata(self) -> None:
        # In every supported version, the first call follows vLLM's warm-up. An earlier forward
        # pass of ours would be the one that is traced, or would capture workspaces that grow later.
        self._start_worker()

    def _start_worker(self) -> None:
        if not hasattr(self, "_worker"):
            self._worker = KVBlendConnectorWorker(
                self._vllm_config, self._settings, self._engine, self._kv_cache_config
            )

    def bind_connector_metadata(self, connector_metadata: KVBlendConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._start_worker()  # vLLM 0.32 asks only the first connector that has a handshake
        self._worker.bind_connector_metadata(connector_metadata)

    def wait_for_save(self) -> None:
        # Unlike `start_load_kv`, this hook follows vLLM's forward pass in every step.
        self._worker.wait_for_save(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        finished, failed = self._worker.take_finished()
        return KVConnectorTransferResults(finished_recving=finished, failed_recving=failed)

    def build_connector_worker_meta(self) -> KVBlendWorkerMetadata | None:
        return self._worker.build_connector_worker_meta()

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        pass

    # A full CUDA graph skips these two hooks, so nothing may depend on them.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        pass
