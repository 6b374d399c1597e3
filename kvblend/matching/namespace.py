"""Model ids: hashes of all that determines KV, so that a chunk is never reused by another model."""

import json
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, get_args

from blake3 import blake3

from kvblend.chunk import MAX_CHUNK_TOKENS, TokenIds, as_token_ids, compute_digest
from kvblend.config import PreambleName

_KV_FORMAT = 1  # increment it when the same inputs would give a chunk different KV
# Config keys that record where a model was loaded from, and do not affect its computation.
_PROVENANCE_KEYS = {"_name_or_path", "_commit_hash", "transformers_version"}
# Model-written. Changing it changes every chunk's key.
_PASSAGE = (
    "Answer the question from the passages.\n\n"
    "The old harbour lies at the mouth of the river. It was built in stone, and small boats "
    "still shelter there in winter.\n\n"
)


class Tokenizer(Protocol):
    @property
    def bos_token_id(self) -> int | None: ...

    @property
    def all_special_ids(self) -> list[int]: ...

    def encode(self, text: str, *, add_special_tokens: bool = ...) -> list[int]: ...

    def decode(self, token_ids: list[int], /) -> Any: ...


def get_preamble_token_ids(name: PreambleName, tokenizer: Tokenizer) -> TokenIds:
    """The tokens that precede every chunk while its KV is computed. CacheBlend uses `bos`."""
    bos_token_ids = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    text = _PASSAGE if name == "passage" else "" if bos_token_ids else "\n"
    return as_token_ids(bos_token_ids + tokenizer.encode(text, add_special_tokens=False))


@dataclass(frozen=True)
class Namespace:
    """The chunks that one model encoded after one preamble."""

    model_id: str  # as in `ChunkInfo.model`
    preamble_token_ids: TokenIds
    max_chunk_tokens: int

    def with_lora(self, lora_digest: str | None) -> Namespace:
        """The namespace of this model with a LoRA adapter, or with None this one."""
        if lora_digest is None:
            return self
        return replace(self, model_id=compute_digest("lora_model", self.model_id, lora_digest))


def build_namespaces(
    fingerprint: str | None, tokenizer: Tokenizer, max_model_len: int, codec: str
) -> dict[PreambleName, Namespace]:
    """`fingerprint` hashes the weights and settings. With None, no other engine shares chunks."""
    fingerprint = fingerprint or secrets.token_hex(32)
    preambles = {name: get_preamble_token_ids(name, tokenizer) for name in get_args(PreambleName)}
    return {
        name: Namespace(
            compute_digest("model", _KV_FORMAT, fingerprint, codec, token_ids.tobytes()),
            token_ids,
            max(1, min(MAX_CHUNK_TOKENS, max_model_len - len(token_ids))),
        )
        for name, token_ids in preambles.items()
    }


def serialize_config(config: dict[str, object]) -> str:
    """Canonical JSON of a model's config, without the `_PROVENANCE_KEYS`."""
    filtered_config = {key: value for key, value in config.items() if key not in _PROVENANCE_KEYS}
    return json.dumps(filtered_config, sort_keys=True, default=str)


def hash_file(path: Path) -> bytes:
    return blake3(max_threads=blake3.AUTO).update_mmap(path).digest()


def compute_files_digest(
    paths: Iterable[Path], get_hash: Callable[[Path], bytes] = hash_file
) -> str:
    """A hash of the files' contents. Their names and order do not affect it."""
    return compute_digest("files", sorted(map(get_hash, paths)))
