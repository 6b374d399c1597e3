#!/usr/bin/env bash
# Install the Python sources of xformers and flash-attn in DIRECTORY, for the adapters' tests.
# They stay out of the environment, where vLLM and Transformers would try to use them.
# usage: fetch_attention_libraries.sh PYTHON DIRECTORY
set -euo pipefail
python=$1 directory=$2
rm -rf "$directory"
# No cache: a later real install would otherwise reuse this flash-attn, built without kernels.
FLASH_ATTENTION_FORCE_BUILD=TRUE FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE \
    "$python" -m pip install --quiet --no-compile --no-deps --no-cache-dir --no-build-isolation \
    --target "$directory" xformers==0.0.35 flash-attn==2.8.3.post2
