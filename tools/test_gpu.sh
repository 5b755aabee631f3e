#!/usr/bin/env bash
# Runs the GPU tests and compute-sanitizer, with the gatefuse that Python imports. If all pass,
# it records that with a hash of the sources, so that CI can tell when the record is stale.
# Usage: test_gpu.sh FOLDER_OF_CPP_TESTS RECORD_FILE | --hash
set -euo pipefail
cd "$(dirname "$0")/.."

source_hash() {
  find src/cuda src/core include/gatefuse/math bindings/torch/cublas.cpp -type f | LC_ALL=C sort |
    xargs cat | sha256sum | cut -c1-16
}
if [[ $1 == --hash ]]; then
  source_hash
  exit
fi

record=${2:?give a file for the record}
log=$(mktemp)
failed=0
card=$(nvidia-smi --query-gpu=name --format=csv,noheader --id=0)
python -c 'import torch; assert torch.cuda.is_available(), "PyTorch sees no GPU"'
jobs=()
start() {
  "$@" &
  jobs+=($!)
}
# The example has no such line if it was built without cuBLAS.
train_mlp() { "$1/../examples/train_mlp" | grep '^gpu, '; }
start "$1/host_test" --gtest_brief=1
start "$1/gpu_test" --gtest_brief=1
start train_mlp "$1"
start python examples/demo.py
cores=$(env -u OMP_NUM_THREADS nproc) # which would otherwise answer with that
export OMP_NUM_THREADS=1
# The ignored files have no GPU test, and import packages that this run does not need.
python -m pytest -q -rsfE -m gpu -n "$cores" --dist worksteal --tb=short --show-capture=no \
  --disable-warnings -p no:benchmark --ignore=tests/{release,python/test_{bench,docs,examples}.py} |
  tee "$log" || failed=1

# Without PyTorch's cache each tensor is an allocation of its own, whose edges the tools know.
sanitize() {
  local options=(--tool "$1" --error-exitcode 1) ignored='^$'
  # It finds hazards in some of cuBLAS's kernels, but leaving those out with --kernel-name makes it
  # crash in them. So awk fails the check on any other kernel's.
  if [[ $1 == racecheck ]]; then options=(--tool "$1" --print-limit 0) ignored=' at nvjet_'; fi
  # It does not see the TMA stores of the Hopper GEMM, and would report each read of a result.
  if [[ $1 == initcheck ]]; then export GATEFUSE_MMA_SYNC=1; fi
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer "${options[@]}" \
    python -m pytest -q --devices=cuda -p no:benchmark -k "$2" $3 --tb=line |
    awk -v ignored="$ignored" '
      $0 ~ ignored { next }
      /=====.*(Error|Warning|access at)/ { failed = 1 }
      /=====/ && shown++ < 20 || /SUMMARY|passed|failed/
      END { exit failed }' | sed "s/^/$1: /"
}
kernels="tests/elementwise tests/quantize"
six_gemms="test_every_kernel and not unfused and dtype0"
checks=(
  "memcheck|$kernels|any_geometry or every_path and silu and not step and not clamped or known_faults or mixture"
  "memcheck|$kernels|any_combination or clamped and test_quantize.py or empty_and_tiny or of_nothing"
  "memcheck|$kernels|training_case or token_rows or test_experts or long_rows"
  "racecheck|$kernels|training_case and expert and 128 or token_rows or test_every_recipe and bfloat16 and not e5m2 and not with_every"
  "racecheck|$kernels|variation and halves and 256"
  "initcheck|$kernels|of_nothing or training_case and 160"
  "memcheck|tests/gemm|not unfused and (every_edge and not 2400 or test_decoding or sums_row_scales or weights_alone)"
  "memcheck|tests/gemm|not unfused and (test_experts and (bad or uneven) or packed_weights or with_sums or quantized_results and block)"
  "racecheck|tests/gemm|not unfused and (every_edge and 257 or test_decoding or every_pair and 130 and block-block)"
  "initcheck|tests/gemm|mma_sync and (sums_row_scales and 700 or test_experts and test_backward and bad)"
  "memcheck|tests/mlp|sort_is_stable or sorted_already and preact or no_experts or any_shape or test_fp8 and pairs"
  "memcheck|tests/mlp/test_fp8_blocks.py|dense and dtype0 or experts and 9 and not 90"
  "racecheck|tests/mlp/test_fp8_blocks.py|dense and dtype0 or experts and 9 and not 90"
  "racecheck|tests/mlp|sort_is_stable and 3000 or gpt_oss_stores"
  "initcheck|tests/mlp|sort_is_stable and 700 or no_experts or $six_gemms and mma_sync"
  "memcheck|tests/mlp|$six_gemms or do_not_take or more_depth"
  "racecheck|tests/mlp|$six_gemms and halves-False"
  "memcheck|tests/decode/test_weights.py tests/mlp/test_adapters.py|dense_and_routed or int4_quantizer or few_tokens"
  "memcheck|tests/decode/test_weights.py|long_rows"
  "memcheck|tests/decode/test_bitsandbytes.py|bitsandbytes and cuda"
  "memcheck|tests/mlp/test_adapters.py|several_blocks and dtype0"
  "racecheck|tests/mlp/test_adapters.py|several_blocks and dtype0 and None or more_depth and not unfused"
  "racecheck|tests/decode/test_weights.py|dense_and_routed and (mxfp4 or block or zero) and not 300"
  "racecheck|tests/decode/test_weights.py|long_rows and (plain or mxfp4)"
  "initcheck|tests/decode/test_weights.py|dense_and_routed and (nvfp4 or zero)"
)
for check in "${checks[@]}"; do
  IFS='|' read -r tool folders selection <<<"$check"
  start sanitize "$tool" "$selection" "$folders"
done
for job in "${jobs[@]}"; do wait "$job" || failed=1; done
((failed == 0))

printf 'sources: %s\ncard: %s\n' "$(source_hash)" "$card" >"$record"
# What was skipped has not been shown to work.
sed -n '/^SKIPPED/p' "$log" >>"$record"
