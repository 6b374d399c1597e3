"""The model's own forward pass over text, with nothing intercepted."""

from typing import Any

import torch
from torch import Tensor

from kvblend.chunk import TokenIds

# An M-RoPE model keeps its last prompt's position offset here, and applies it to any cache.
_POSITION_OFFSET = "rope_deltas"
_MEDIA_TOKEN_FIELDS = ("image_token_id", "video_token_id", "audio_token_id")


class StockModel:
    def __init__(self, model: Any) -> None:
        self._model, config = model, model.config
        self._offset_modules = [each for each in model.modules() if _POSITION_OFFSET in vars(each)]
        self.is_multimodal = config.get_text_config() is not config
        media_token_ids = (getattr(config, name, None) for name in _MEDIA_TOKEN_FIELDS)
        self.media_token_ids = [each for each in media_token_ids if each is not None]

    @property
    def eos_token_ids(self) -> list[int]:
        config = getattr(self._model, "generation_config", None)
        token_ids = getattr(config, "eos_token_id", None)
        return [token_ids] if isinstance(token_ids, int) else list(token_ids or ())

    def reset_position_offset(self) -> None:
        """As the model's own prefill of a text prompt does."""
        for module in self._offset_modules:
            setattr(module, _POSITION_OFFSET, None)

    @torch.inference_mode(False)
    @torch.no_grad()
    def compute_logprobs(self, token_ids: TokenIds, cache: Any, num_rows: int = 1) -> Tensor:
        """Extend `cache` by the `token_ids` that it lacks. Returns [num_rows, vocab_size].

        The rows are the next-token distributions at the last positions.
        """
        start, device = int(cache.get_seq_length()), self._model.device
        output = self._model(
            input_ids=torch.tensor(token_ids[start:], dtype=torch.long, device=device)[None],
            position_ids=torch.arange(start, len(token_ids), device=device)[None],
            cache=cache,
            use_cache=True,
            logits_to_keep=num_rows,
        )
        return output.logits[0, -num_rows:].float().log_softmax(-1)
