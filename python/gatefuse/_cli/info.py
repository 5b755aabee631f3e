"""gatefuse info. It imports no framework, so it works where one is broken."""

import importlib.metadata
import platform
from argparse import Namespace

import gatefuse


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def run(_: Namespace) -> int:
    lines = {
        "gatefuse": gatefuse.__version__,
        "python": f"{platform.python_version()} on {platform.machine()}",
        **gatefuse.backends(),
        "threads": gatefuse.get_num_threads(),
        **{package: _version(package) for package in ("numpy", "torch", "jax")},
        "activations": " ".join(gatefuse.activations()),
    }
    for name, value in lines.items():
        print(f"{name:13}{value}")
    return 0
