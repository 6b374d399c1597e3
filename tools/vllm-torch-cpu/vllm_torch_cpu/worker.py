from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from .gated_delta_net import install_gated_delta_net
from .mamba import export_checkpoints


class HybridModelWorker(CPUWorker):
    """Replaces the Triton kernels of recurrent layers, in the process that runs the model."""

    def __init__(self, *args, **kwargs):
        install_gated_delta_net()
        MambaPrefillCheckpointExporter.export = export_checkpoints
        super().__init__(*args, **kwargs)

    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)  # for the gated delta net's checkpoint buffer
