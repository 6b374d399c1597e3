"""Tiny vision towers and their processor files."""

from functools import partial

from tests.utils.families.family import Vision

_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def _make_qwen_config(text_config, token_ids, **vision_config):
    return {
        "vision_config": {
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 2,
            "patch_size": 16,
            "out_hidden_size": text_config["hidden_size"],
            **vision_config,
        },
        **token_ids,
    }


def _make_qwen_vision(processor_prefix, video_processor_prefix, **vision_config):
    common = {
        "processor_class": f"{processor_prefix}Processor",
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": 64**2, "longest_edge": 128**2},
    }
    return Vision(
        partial(_make_qwen_config, **vision_config),
        {
            "preprocessor_config.json": common | {"image_processor_type": "Qwen2VLImageProcessor"},
            "video_preprocessor_config.json": {
                **common,
                "video_processor_type": f"{video_processor_prefix}VideoProcessor",
            },
        },
        {
            "image_token": "<|image_pad|>",
            "video_token": "<|video_pad|>",
            "vision_start_token": "<|vision_start|>",
            "vision_end_token": "<|vision_end|>",
        },
    )


def _make_gemma3_config(text_config, token_ids):
    return {
        "vision_config": _TOWER | {"image_size": 64, "patch_size": 16, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        **{name.removesuffix("id") + "index": value for name, value in token_ids.items()},
    }


def _make_gemma4_config(text_config, token_ids):
    tower = {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256}
    return {"vision_config": _TOWER | tower | {"default_output_length": 70}, **token_ids}


def _make_llama4_config(text_config, token_ids):
    return {
        "vision_config": {
            **_TOWER,
            "image_size": 56,
            "intermediate_size": 256,  # the adapter's input: four patches after the pixel shuffle
            "projector_input_dim": 64,
            "projector_output_dim": 64,
            "vision_output_dim": 64,
        },
        "image_token_index": token_ids["patch_token_id"],
        "boi_token_index": token_ids["boi_token_id"],
        "eoi_token_index": token_ids["eoi_token_id"],
    }


QWEN2_5_VL = _make_qwen_vision("Qwen2_5_VL", "Qwen2VL", window_size=64, fullatt_block_indexes=[1])
QWEN3_VL = _make_qwen_vision(
    "Qwen3VL", "Qwen3VL", num_position_embeddings=16, deepstack_visual_indexes=[0]
)
QWEN3_5 = _make_qwen_vision(
    "Qwen3VL", "Qwen3VL", num_position_embeddings=16, deepstack_visual_indexes=[]
)
# Text only: with an image, vLLM looks up Gemma's newline tokens, which this tokenizer lacks.
GEMMA3 = Vision(
    _make_gemma3_config,
    {
        "processor_config.json": {
            "processor_class": "Gemma3Processor",
            "image_seq_length": 4,
            "image_processor": {
                "image_processor_type": "Gemma3ImageProcessor",
                "size": {"height": 64, "width": 64},
            },
        }
    },
    {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
)
GEMMA4 = Vision(
    _make_gemma4_config,
    {
        "processor_config.json": {
            "processor_class": "Gemma4Processor",
            "image_seq_length": 70,
            "image_processor": {
                "image_processor_type": "Gemma4ImageProcessor",
                "max_soft_tokens": 70,
                "do_rescale": True,  # vLLM reads this file, not the processor's defaults
            },
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor", "num_frames": 2},
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        }
    },
    {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "video_token": "<|video|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
    },
)
LLAMA4 = Vision(
    _make_llama4_config,
    {
        "processor_config.json": {
            "processor_class": "Llama4Processor",
            "image_processor": {
                "image_processor_type": "Llama4ImageProcessor",
                "size": {"height": 56, "width": 56},
                "max_patches": 4,
            },
        }
    },
    {
        "boi_token": "<|image_start|>",
        "eoi_token": "<|image_end|>",
        "image_token": "<|image|>",
        "patch_token": "<|patch|>",
        "tile_x_token": "<|tile_x_separator|>",
        "tile_y_token": "<|tile_y_separator|>",
    },
)
