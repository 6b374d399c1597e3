#!/bin/sh
# Usage: ensure_conda_program.sh PROGRAM PACKAGE DIRECTORY
# Unless PROGRAM is on PATH, install conda-forge's PACKAGE so that it is in DIRECTORY/bin.
set -eu

command -v "$1" >/dev/null && exit 0
if ! command -v micromamba >/dev/null; then
    echo "The tests need $1 on PATH, or micromamba to install conda-forge's $2." >&2
    exit 1
fi

micromamba create --yes --quiet --prefix "$3" --override-channels --channel conda-forge "$2"
