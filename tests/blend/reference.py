"""Reference implementations of the steps of token selection. They use no code of the blend."""

import math
from collections import Counter

import numpy as np
import torch
from transformers import DynamicCache


def list_ngrams(token_ids, ngram_size):
    starts = range(len(token_ids) - ngram_size + 1)
    return [tuple(token_ids[start : start + ngram_size]) for start in starts]


def score_quotes(token_ids, question_token_ids, matched_mask):
    prefix_token_ids = token_ids[: matched_mask.argmax()][-128:]
    scores = np.zeros(len(token_ids))
    for ngram_size in (2, 3, 5):
        question_ngrams = set(list_ngrams(prefix_token_ids + question_token_ids, ngram_size))
        quotes_by_start = {
            start: ngram
            for start, ngram in enumerate(list_ngrams(token_ids, ngram_size))
            if ngram in question_ngrams and matched_mask[start]
        }
        num_occurrences = Counter(quotes_by_start.values())
        for start, ngram in quotes_by_start.items():
            scores[max(start - 4, 0) : start + 24] += 1 / num_occurrences[ngram] ** 2
    return scores


def add_quote_scores(attention_scores, quote_scores, matched_mask, k):
    attention_threshold = sorted(attention_scores[matched_mask])[-k]
    quote_threshold = max(2, sorted(quote_scores)[-math.ceil(k / 2)])
    return attention_scores + attention_threshold * np.minimum(quote_scores / quote_threshold, 1.5)


def estimate_staleness(token_ids, spans, excerpt_documents=()):
    """spans: the (start, end, offset in the chunk, document) of each hit."""
    ngrams, staleness = list_ngrams(token_ids, 4), np.zeros(len(token_ids))
    is_repeat = np.zeros(len(token_ids), bool)
    for start, end, offset, _ in spans:
        earlier_ngrams = set(list_ngrams(token_ids[: max(0, start - offset)], 4))
        for position in range(max(start, 3), end):
            is_repeat[position] = ngrams[position - 3] in earlier_ngrams
    for index, (start, end, offset, document) in enumerate(spans):
        is_continuation = index and spans[index - 1][3] == document
        head_error = 8 if is_continuation or document in excerpt_documents else 2
        for position in range(start, end):
            count = is_repeat[max(0, position - 11) : position + 5].sum()
            error = 0.015 + head_error / (position - start + offset + 2) + min(count / 8, 0.6)
            staleness[position] = math.sqrt(error)
        repeat_ratio = is_repeat[start:end].mean()
        staleness[start:end] *= np.interp(repeat_ratio, (0.2, 0.35, 0.7, 0.9), (1, 3.5, 3.5, 1))
    return staleness


def select_top_k(scores, matched_mask, k, question_start):
    """The top positions from the first matched one on, until `k` of them are matched."""
    sort_keys = np.nan_to_num(-scores, nan=np.inf)
    selected_mask, num_gap_tokens = np.zeros(len(scores), bool), k // 2
    for position in sorted(range(matched_mask.argmax(), question_start), key=sort_keys.__getitem__):
        if k and (matched_mask[position] or num_gap_tokens):
            selected_mask[position] = True
            k -= int(matched_mask[position])
            num_gap_tokens -= int(not matched_mask[position])
    return selected_mask


def stack_kv(cache):
    """[num_layers, 2, num_kv_heads, num_tokens, head_size]."""
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])


@torch.no_grad()
def compute_kv(model, token_ids, start=0):
    """The KV of a full prefill whose first token is at position `start`."""
    cache, positions = DynamicCache(), torch.arange(start, start + len(token_ids))
    # Transformers infers packed sequences from the positions unless it is given a mask.
    model.get_decoder()(
        torch.tensor([token_ids]),
        attention_mask=torch.ones(1, len(token_ids)),
        position_ids=positions[None],
        cache=cache,
    )
    return stack_kv(cache)


class ReferenceBlend:
    """A prompt's stored KV, and forward passes over it, for a model with eager attention.

    `spans` are the prompt ranges that hold one whole chunk each.
    """

    def __init__(self, model, preamble_token_ids, prompt_token_ids, spans):
        self.model, self.spans, self.question_start = model, spans, spans[-1].end
        tail = prompt_token_ids[self.question_start :]
        self.question_token_ids = tail if len(tail) <= 128 else tail[:64] + tail[-64:]
        self.token_ids = prompt_token_ids[: self.question_start + len(self.question_token_ids)]
        self.full_prefill_kv = compute_kv(model, self.token_ids)
        self.kv = torch.zeros_like(self.full_prefill_kv)
        self.matched_mask = np.zeros(len(self.token_ids), bool)
        for span in spans:
            # RoPE is relative, so shifting the preamble's positions replaces rotating the keys.
            token_ids = preamble_token_ids + self.token_ids[span.start : span.end]
            kv = compute_kv(model, token_ids, span.start - len(preamble_token_ids))
            self.kv[:, :, :, span.start : span.end] = kv[:, :, :, len(preamble_token_ids) :]
            self.matched_mask[span.start : span.end] = True

    @torch.no_grad()
    def recompute(self, mask, num_layers=None, token_ids=None):
        """Overwrite the first `num_layers` of `kv` at the positions of `mask`.

        Returns the attention weights: [num_layers, num_heads, num_queries, num_tokens].
        """
        num_tokens, positions = len(mask), torch.tensor(np.flatnonzero(mask))
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(self.kv):
            cache.update(keys[None], values[None], layer)
        # The new KV is appended to the cache, and the KV that it replaces is masked.
        key_positions = torch.cat([torch.arange(num_tokens), positions])
        is_masked = key_positions > positions[:, None]
        is_masked[:, positions] = True
        output = self.model.get_decoder()(
            torch.tensor(token_ids or self.token_ids)[None, positions],
            attention_mask=torch.where(is_masked, -torch.inf, 0.0)[None, None],
            position_ids=positions[None],
            cache=cache,
            output_attentions=True,
        )
        self.kv[:num_layers, :, :, positions] = stack_kv(cache)[:num_layers, :, :, num_tokens:]
        weights = torch.cat(output.attentions)
        return weights[..., :num_tokens].index_add(3, positions, weights[..., num_tokens:])
