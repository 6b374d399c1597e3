#!/usr/bin/env bash
# Build Arctic Inference, which vLLM's suffix decoding imports, in DIRECTORY. It has no wheel.
# PYTHON's environment is not changed.
# usage: build_arctic_inference.sh PYTHON DIRECTORY
set -euo pipefail
python=$1 directory=$2
build_tools=$(mktemp -d)
trap 'rm -rf "$build_tools"' EXIT
install() { "$python" -m pip install --quiet --no-compile --no-deps "$@"; }

rm -rf "$directory"
# An isolated build would download a second torch, which the suffix tree does not link against.
install --target "$build_tools" cmake==4.5.2 nanobind==2.9.2
PYTHONPATH=$build_tools PATH=$build_tools/bin:$PATH CMAKE_ARGS=-DPython_EXECUTABLE=$(realpath -s "$python") \
    install --no-build-isolation --target "$directory" arctic-inference==0.3.0
# Its metadata registers a plugin that patches vLLM, and the tests need a stock one.
rm -r "$directory"/arctic_inference-*.dist-info
