#!/usr/bin/env bash
# Builds examples/cutlass against the packaged CUTLASS and runs it, then checks that misusing the
# header stops the compiler with our message. With --headers, only fetches CUTLASS and says where.
set -euo pipefail
cd "$(dirname "$0")/.."

version=4.2.0.0
folder=build/cutlass
headers=$folder/$version/cutlass_library/source/include

if ! command -v nvcc >/dev/null; then
  echo "skipped: the CUTLASS example needs nvcc" >&2
  exit
fi
if [[ ! -d $headers ]]; then
  python -m pip install --quiet --no-deps --no-compile --target "$folder/$version" \
    "nvidia-cutlass==$version" >&2
fi
if [[ ${1:-} == --headers ]]; then
  echo "$headers"
  exit
fi

# The last folder is where CMake puts DLPack on a system that has none.
flags=(-std=c++20 -O2 -DNDEBUG -gencode arch=compute_90a,code=sm_90a --expt-relaxed-constexpr
  -Iinclude -isystem "$headers" -isystem build/python/fetched/libdlpack-dev/include)

nvcc "${flags[@]}" -Werror=all-warnings examples/cutlass/*.cu -o "$folder/example" \
  -DGATEFUSE_CUSTOM_ACTIVATIONS="\"$PWD/examples/custom_activation/hardswish.inc\""
# 77 means that the host's checks passed and there is no Hopper GPU for the rest.
"$folder/example" || [[ $? == 77 ]]

refused() {
  printf '#include "gatefuse/cutlass.cuh"\n%s\n' "$1" >"$folder/misuse.cu"
  if nvcc "${flags[@]}" -ptx "$folder/misuse.cu" -o "$folder/misuse.ptx" 2>"$folder/misuse.log" ||
    ! grep -q "gf::Epilogue: .*$2" "$folder/misuse.log"; then
    cat "$folder/misuse.log" >&2
    echo "failed: '$1' was not refused with '$2'" >&2
    exit 1
  fi
}
refused 'gf::Epilogue<gf::activation_id("gelu")>::Arguments arguments;' 'no activation has this name'
refused 'gf::Epilogue<gf::activation_id("situ")>::Forward<float> functor;' 'no ungated form'
refused 'gf::Epilogue<gf::activation_id("situ")>::Backward<float> functor;' 'no ungated form'
refused 'gf::Epilogue<gf::activation_id("fatrelu")>::Arguments arguments{1, 2};' 'more values'
refused 'double y = gf::Epilogue<gf::activation_id("silu")>::Forward<double>()(1);' 'compute type'
echo "misuse is refused: ok"
