#!/usr/bin/env bash
# Runs the tests and compute-sanitizer on a GPU, with the gatefuse that Python imports. If all pass,
# it records that with a hash of the CUDA sources, so that CI can tell when the record is stale.
# Usage: test_gpu.sh FOLDER_OF_CPP_TESTS RECORD_FILE | --hash
set -euo pipefail
cd "$(dirname "$0")/.."

source_hash() {
  find src/cuda include/gatefuse/math -type f | LC_ALL=C sort | xargs cat | sha256sum | cut -c1-16
}
if [[ $1 == --hash ]]; then
  source_hash
  exit
fi

card=$(nvidia-smi --query-gpu=name --format=csv,noheader --id=0)
python -c 'import torch; assert torch.cuda.is_available(), "PyTorch sees no GPU"'
"$1/host_test" --gtest_brief=1
"$1/gpu_test" --gtest_brief=1
OMP_NUM_THREADS=2 python -m pytest -q -n "$(($(nproc) * 3 / 4 + 1))" --tb=short --show-capture=no \
  --disable-warnings

# Without PyTorch's cache each tensor is an allocation of its own, whose edges the tools know.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --kernel-name kns=gatefuse python -m pytest -q --devices=cuda -k "$2" tests/kernels |
    tail -n 5 | sed "s/^/$1: /"
}
sanitize memcheck "geometry and not every_path" &
sanitize memcheck "every_path and silu or known_faults or mixture" &
for _ in 1 2; do wait -n; done

printf 'sources: %s\ncard: %s\n' "$(source_hash)" "$card" >"$2"
