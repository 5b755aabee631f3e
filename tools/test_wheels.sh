#!/usr/bin/env bash
# Builds two wheels and tests each in an environment of its own: the release, with every GPU
# architecture, and one made without CUDA and with the example's custom activation.
set -euo pipefail
cd "$(dirname "$0")/.."
unset CUDAARCHS

install() {
  local folder=build/wheels/$1
  rm -rf "$folder/dist" "$folder/venv"
  python -m pip wheel --quiet --no-deps --no-build-isolation . --wheel-dir "$folder/dist" \
    -Cbuild-dir="$folder/build" "${@:2}"
  python -m venv "$folder/venv"
  "$folder/venv/bin/pip" install --quiet "$folder"/dist/*.whl hypothesis pytest scipy
}

install release -Ccmake.define.GATEFUSE_STRICT=ON
build/wheels/release/venv/bin/pytest -q --devices=cpu tests/kernels

install custom -Ccmake.define.GATEFUSE_CUDA=OFF \
  -Ccmake.define.GATEFUSE_CUSTOM_ACTIVATIONS="$PWD/examples/custom_activation/hardswish.inc"
PYTHONPATH=tests:examples/custom_activation \
  build/wheels/custom/venv/bin/pytest -q --devices=cpu -p formula tests/kernels -k hardswish
build/wheels/custom/venv/bin/python -c \
  'import gatefuse; assert "Build gatefuse with nvcc" in gatefuse.backends()["cuda"]'
