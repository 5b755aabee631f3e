"""Reads the kernels of a built CUDA library."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Registers are tuned for these cards, and with CUDA 13. Elsewhere a few values may go to the stack.
TUNED_ARCHITECTURES = "sm_80", "sm_86", "sm_89", "sm_90", "sm_90a"
UNTUNED_STACK_BYTES = 256


def _command(library, option):
    if not library.exists():
        pytest.skip("built without nvcc")
    wheels = (path for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/cuobjdump"))
    if not (program := next(wheels, shutil.which("cuobjdump"))):
        pytest.skip("cuobjdump is not installed")
    return [program, option, library]


@functools.cache
def cuobjdump(library, option):
    output = subprocess.check_output(_command(library, option))
    return subprocess.run("c++filt", input=output, capture_output=True, check=True).stdout.decode()


def _is_from_cuda_12(library):
    """Reads only the first header, since the whole listing is very long."""
    with subprocess.Popen(_command(library, "-elf"), stdout=subprocess.PIPE) as process:
        return b"toolkit=12" in next(line for line in process.stdout if b"toolkit=" in line)


def stack_frames(library):
    """For each architecture, the bytes of stack that each kernel takes."""
    frames = {}
    for part in cuobjdump(library, "-res-usage").split("\narch = ")[1:]:
        frames.setdefault(part.split()[0], []).extend(map(int, re.findall(r"STACK:(\d+)", part)))
    return {architecture: sizes for architecture, sizes in frames.items() if sizes}


def assert_no_spills(library):
    frames = stack_frames(library)
    assert frames
    is_cuda_12 = _is_from_cuda_12(library)
    for architecture, sizes in frames.items():
        is_tuned = architecture in TUNED_ARCHITECTURES and not is_cuda_12
        assert max(sizes) <= (0 if is_tuned else UNTUNED_STACK_BYTES), architecture
