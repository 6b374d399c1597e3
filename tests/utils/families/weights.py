"""Changes to Transformers' initial weights, so that every parameter affects the output."""

import math


def randomize_constant_parameters(model):
    """A constant such as a zero bias would hide code that ignores the parameter."""
    import torch

    initializer_range = model.config.get_text_config().initializer_range
    for name, tensor in model.state_dict().items():
        leaf_name = name.rpartition(".")[2]
        if leaf_name == "sinks":
            # Comparable to the log-sum-exp of a row of attention logits.
            tensor.uniform_(2, 6)
        elif leaf_name == "A_log":
            # With `dt_bias`, a head's state decays by a factor of e in about 50 to 500 tokens.
            tensor.uniform_(math.log(0.02), math.log(0.05))
        elif leaf_name == "dt_bias":
            tensor.uniform_(-2.5, -1.5)
        elif name.endswith("conv1d.weight"):
            tensor.normal_(0, 0.5)
        elif tensor.is_floating_point() and tensor.isfinite().all() and _is_constant(tensor):
            tensor += initializer_range * torch.randn_like(tensor)


def scale_queries(model):
    """Give attention logits a standard deviation near 2 where the architecture is far from it."""
    model_type = model.config.model_type
    for name, tensor in model.state_dict().items():
        if name.endswith("q_norm.weight") and model_type.startswith("gemma4"):
            tensor *= 2 / math.sqrt(len(tensor))  # Gemma 4 does not scale its logits
        elif name.endswith("q_norm.weight") and model_type.startswith("qwen3"):
            tensor += 1  # the norm's scale is `weight` or `1 + weight`, and becomes 2 either way
        elif name.endswith("q_b_proj.weight") and model_type == "glm4_moe_lite":
            tensor *= 2


def _is_constant(tensor):
    return tensor.numel() > 0 and tensor.min() == tensor.max()
