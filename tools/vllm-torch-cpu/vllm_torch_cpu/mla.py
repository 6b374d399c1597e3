"""Dense MLA in the CUDA backends' layout: [num_blocks, block_size, latent + rope]."""

import torch
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl


class TorchMlaBackend(CPUMLABackend):
    """vLLM's CPU backend, without the native decode kernel and its fixed sizes."""

    @staticmethod
    def get_impl_cls():
        return TorchMlaImpl

    @classmethod
    def get_supported_head_sizes(cls):
        return []  # any

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def supports_block_size(cls, block_size):
        return block_size is None or block_size % 16 == 0


class TorchMlaImpl(CPUMLAImpl):
    def forward_mqa(self, q, kv_c_and_k_pe_cache, attn_metadata, layer):
        queries = torch.cat(q, -1) if isinstance(q, tuple) else q
        decode, block_size = attn_metadata.decode, kv_c_and_k_pe_cache.shape[1]
        out = queries.new_empty(*queries.shape[:2], self.kv_lora_rank)
        for row, seq_len in enumerate(decode.seq_lens.tolist()):
            block_ids = decode.block_table[row, : -(-seq_len // block_size)]
            keys = kv_c_and_k_pe_cache[block_ids].flatten(0, 1)[:seq_len].float()
            weights = (queries[row].float() @ keys.T * self.scale).softmax(-1)
            out[row] = weights @ keys[:, : self.kv_lora_rank]
        return out, None
