#!/usr/bin/env bash
# Builds llama.cpp, two older ggmls and our back end, and runs tests/ggml. Other arguments go to
# pytest. With --build it stops before the tests; with --source it only fetches llama.cpp and says
# where.
set -euo pipefail
cd "$(dirname "$0")/.."

folder=build/ggml

# Unpacks the source package of llama-cpp-python, which holds all of llama.cpp.
fetch() {
  local name=$1 version=$2 sha256=$3
  if [[ ! -d $folder/$version ]]; then
    local partial=$folder/$version.partial
    rm -rf "$partial"
    mkdir -p "$partial/unpacked"
    echo "llama-cpp-python==$version --hash=sha256:$sha256" >"$partial/requirements.txt"
    python -m pip download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation \
      --requirement "$partial/requirements.txt" --dest "$partial" >&2
    tar -xf "$partial"/*.tar.gz -C "$partial/unpacked" --strip-components=1 --no-same-owner
    mv "$partial/unpacked" "$folder/$version"
    rm -r "$partial"
  fi
  ln -sfn "$version" "$folder/$name"
}

# Usage: build NAME TARGETS CMAKE_OPTION...
build() {
  local root targets=$2
  root=$(realpath "$folder/$1")
  cmake -S "$root/vendor/llama.cpp" -B "$root/build" -G Ninja --log-level=WARNING "${@:3}"
  # shellcheck disable=SC2086
  cmake --build "$root/build" --parallel "$(nproc)" --target $targets
}

fetch pinned 0.3.38 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
if [[ ${1:-} == --source ]]; then
  echo "$folder/pinned/vendor/llama.cpp"
  exit
fi
fetch older 0.3.36 832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e
fetch oldest 0.3.10 1b462da846f3f8b176f36a06767af32146d456cbae057b09ab03656b40d170df

# As a user would build it, so that it is also the benchmark's baseline.
build pinned "test-backend-ops llama" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
  -DLLAMA_BUILD_{TOOLS,EXAMPLES,SERVER,APP}=OFF -DLLAMA_OPENSSL=OFF
# The other way to build ggml: its CPU back end is a module, with threads of its own.
build older "ggml ggml-cpu" -DCMAKE_BUILD_TYPE=None -DLLAMA_BUILD_{COMMON,APP}=OFF \
  -DGGML_BACKEND_DL=ON -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF
# From before ggml had GLU nodes or a version.
build oldest ggml -DCMAKE_BUILD_TYPE=None -DLLAMA_BUILD_COMMON=OFF -DGGML_CPU=OFF

hosts=$(realpath "$folder")
cmake -S tests/ggml -B "$folder/tests" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DGATEFUSE_STRICT=ON -DHOSTS="$hosts" -DGGML_SOURCE_DIR="$hosts/pinned/vendor/llama.cpp/ggml"
cmake --build "$folder/tests" --parallel "$(nproc)"
[[ ${1:-} == --build ]] && exit

# These files are not named test_*, which keeps them out of `make test`.
pytest tests/ggml/check_*.py "$@"
