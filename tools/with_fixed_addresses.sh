#!/usr/bin/env bash
# Runs a command without address randomization, where the system allows that. Before clang 18, the
# sanitizers crash at start under the wider randomization of recent kernels.
set -euo pipefail
if setarch --addr-no-randomize true 2>/dev/null; then exec setarch --addr-no-randomize "$@"; fi
exec "$@"
