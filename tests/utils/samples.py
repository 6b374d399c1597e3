"""Chunks whose token ids and KV are determined by a seed."""

import time
from dataclasses import replace

import numpy as np
import torch

from kvblend.chunk import (
    Chunk,
    ChunkInfo,
    as_token_ids,
    compute_digest,
    get_document_id,
    get_tenant_id,
)
from kvblend.codecs import KEY_BITS
from kvblend.matching.index import ChunkIndex
from kvblend.packing import pack_kv
from kvblend.store.documents.overlap import get_learned_id
from kvblend.store.documents.types import Document
from kvblend.store.format import codec

MODEL = compute_digest("model")
CPU = torch.device("cpu")


def build_chunk_index(infos):
    index = ChunkIndex()
    for info in infos:
        index.add(info)
    return index


def make_chunk_info(seed, num_tokens=16, **labels):
    defaults = {
        "model": MODEL,
        "tenant": get_tenant_id(None),
        "document": compute_digest("document", seed),
    }
    token_ids = as_token_ids(np.arange(num_tokens) + seed * 10_000)
    return ChunkInfo(token_bytes=token_ids.tobytes(), **defaults | labels)


def make_chunk(seed, num_tokens=16, dtype=torch.bfloat16, codec="lossless", **labels):
    """1 KiB per token with a 16-bit dtype, unless `codec` is packed."""
    generator = torch.Generator().manual_seed(seed)
    kv = torch.randn(2, 2, 2, num_tokens, 64, generator=generator).to(dtype)
    info = make_chunk_info(seed, num_tokens, **labels)
    if codec not in KEY_BITS:
        return Chunk(info, kv)
    return Chunk.from_buffer(
        info, pack_kv(kv, codec).data.flatten(), {"kv": tuple(kv.shape)}, dtype, codec
    )


def make_record(seed, num_tokens=16, **labels):
    return codec.encode(make_chunk(seed, num_tokens, **labels))


def make_document_chunks(*token_ranges, model=MODEL, salt=None):
    """One document with a chunk for each range of token ids."""
    tenant, texts = get_tenant_id(salt), [as_token_ids(each).tobytes() for each in token_ranges]
    document = get_document_id(tenant, b"".join(texts))
    infos = [ChunkInfo(model, tenant, document, text) for text in texts]
    return [Chunk(info, torch.zeros(1, 2, 1, len(info), 64)) for info in infos]


def make_learned_chunk(token_ids, **labels):
    (chunk,) = make_document_chunks(token_ids, **labels)
    label = get_learned_id(chunk.info.tenant, chunk.info.token_bytes)
    return Chunk(replace(chunk.info, document=label), chunk.kv)


def write_chunks(tier, *token_ranges, **labels):
    """Write a document's chunks without a record. Returns their infos."""
    chunks = make_document_chunks(*token_ranges, **labels)
    for chunk in chunks:
        tier.put(codec.encode(chunk))
    return [chunk.info for chunk in chunks]


def save_document(tier, name, *token_ranges, **labels):
    infos = write_chunks(tier, *token_ranges, **labels)
    document = Document.from_chunks(infos, name, 1, time.time())
    assert tier.documents.save(document)
    return document


def is_bitwise_equal(first, second):
    first_bytes, second_bytes = first.view(torch.uint8), second.view(torch.uint8)
    return first.dtype == second.dtype and torch.equal(first_bytes, second_bytes)
