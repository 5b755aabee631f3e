#!/usr/bin/env bash
# Fuzzes the C ABI under ASan and UBSan. With no arguments it makes a short seeded run. Otherwise
# they are libFuzzer's: -max_total_time=600 for a long run, or a saved input to repeat a failure.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=build/fuzz
CC=clang CXX=clang++ cmake -S tests/fuzz -B $folder -G Ninja --log-level=WARNING \
  -DCMAKE_BUILD_TYPE=None
cmake --build $folder

if [[ $# == 0 ]]; then
  export GATEFUSE_FUZZ_CHECK_REACH=1
  set -- -seed=1 -runs=100000 -verbosity=0
fi
UBSAN_OPTIONS=print_stacktrace=1 exec tools/with_fixed_addresses.sh $folder/fuzzer \
  -print_funcs=0 -reduce_inputs=0 -artifact_prefix=$folder/ "$@"
