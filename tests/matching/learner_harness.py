import random
from itertools import batched
from unittest.mock import patch

from kvblend.chunk import ChunkInfo, as_token_ids, get_document_id
from kvblend.matching.index import ChunkIndex
from kvblend.matching.learner import Learner
from kvblend.store.documents.overlap import get_learned_id


class LearnerHarness:
    """A `Learner` and a `ChunkIndex`. Proposed spans are indexed at once if `store` is true."""

    def __init__(self, seed=0, max_chunk_tokens=4096):
        self.rng = random.Random(seed)
        # Fixed hash keys, since two windows that share a slot can move a boundary by a token.
        with patch("secrets.token_bytes", random.Random(0).randbytes):
            self.learner, self.index = Learner(max_chunk_tokens), ChunkIndex()
        self.proposed = []

    def random_token_ids(self, length):
        return self.rng.choices(range(10, 50_000), k=length)

    def add(self, token_ids, tenant="t", get_label=get_document_id):
        token_bytes = as_token_ids(token_ids).tobytes()
        self.index.add(ChunkInfo("m", tenant, get_label(tenant, token_bytes), token_bytes))

    def add_with_excerpts(self, token_ids, excerpt_length=64):
        """Store a document as one whole chunk, and its slices after the first as excerpt chunks."""
        label = get_document_id("t", as_token_ids(token_ids).tobytes())
        _, *excerpts = batched(token_ids, excerpt_length, strict=False)
        for chunk in (token_ids, *excerpts):
            self.index.add(ChunkInfo("m", "t", label, as_token_ids(chunk).tobytes()))

    def send(self, prompt, tenant="t", store=True, num_cached_tokens=0):
        """Returns how many tokens matched."""
        hits = self.index.find_hits("m", tenant, as_token_ids(prompt))
        token_ids = as_token_ids(prompt)
        self.spans = self.learner.observe_prompt(tenant, token_ids, hits, num_cached_tokens)
        for start, end, _ in self.spans:
            self.proposed.append(prompt[start:end])
            if store:
                self.add(prompt[start:end], tenant, get_learned_id)
                self.learner.finish_span(tenant, token_ids[start:end])
        return sum(map(len, hits))

    def send_in_new_context(self, token_ids, **options):
        """Send `token_ids` between a new random prefix and a new random suffix."""
        return self.send(
            self.random_token_ids(20) + token_ids + self.random_token_ids(20), **options
        )
