"""A model whose mask differs from what its layers report is refused."""

import pytest

from kvblend.errors import UnsupportedError
from kvblend_transformers.engine import TransformersEngine
from tests.utils.models import ARCHITECTURES, make_tiny_model


def test_a_bidirectional_mask_is_refused():
    model_type, overrides = ARCHITECTURES["gemma3"]
    model = make_tiny_model(model_type, overrides | {"use_bidirectional_attention": True})
    with pytest.raises(UnsupportedError, match="attention mask"):
        TransformersEngine(model)


@pytest.mark.parametrize("reported_window", [None, 49])
def test_a_window_that_the_layer_misreports_is_refused(reported_window):
    model = make_tiny_model(*ARCHITECTURES["gemma3"])
    TransformersEngine(model)
    model.model.layers[2].self_attn.sliding_window = reported_window
    with pytest.raises(UnsupportedError, match=f"sliding_window={reported_window}"):
        TransformersEngine(model)
