"""The linear recurrence that Mamba2 and the gated delta rule share."""

import torch

_CHUNK_SIZE = 64


def scan_sequence(state, query, key, value, log_decay, beta=None):
    """Return one sequence's outputs and final state, in float32.

    For each token, `state = exp(log_decay) * state + outer(update, key)`, and the output is
    `state @ query`. Without `beta`, `update` is `value`. With it, `update` is
    `beta * (value - exp(log_decay) * state @ key)`, which is the delta rule.

    `state` is [num_heads, value_size, key_size]. `query` and `key` are
    [num_tokens, num_groups, key_size], `value` is [num_tokens, num_heads, value_size], and
    `log_decay` and `beta` are [num_tokens, num_heads].
    """
    state = state.float()
    query, key = (
        tensor.repeat_interleave(len(state) // key.shape[1], 1) for tensor in (query, key)
    )
    inputs = [query, key, value, log_decay[..., None], *([] if beta is None else [beta[..., None]])]
    out = torch.empty(value.shape, dtype=torch.float32)
    for start in range(0, len(value), _CHUNK_SIZE):
        tokens = slice(start, start + _CHUNK_SIZE)
        chunk_out, state = _scan_chunk(
            state, *(tensor[tokens].transpose(0, 1).float() for tensor in inputs)
        )
        out[tokens] = chunk_out.transpose(0, 1)
    return out, state


def _scan_chunk(state, query, key, value, log_decay, beta=None):
    """Each argument after `state` is [num_heads, num_tokens, size]."""
    cumulative = log_decay.cumsum(1)
    state_decay = cumulative.exp()
    # The decay from the column's token to the row's token.
    pair_decay = (cumulative - cumulative.mT).tril().exp().tril()
    update = value
    if beta is not None:
        update = torch.linalg.solve_triangular(
            beta * (key @ key.mT) * pair_decay,
            beta * (value - state_decay * (key @ state.mT)),
            upper=False,
            unitriangular=True,
        )
    out = state_decay * (query @ state.mT) + (query @ key.mT * pair_decay) @ update
    return out, state_decay[:, -1:] * state + (update.mT * pair_decay[:, -1:]) @ key
