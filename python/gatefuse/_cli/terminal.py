"""What the subcommands share: refusals, optional packages, progress and tables."""

import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gatefuse


class Refusal(Exception):
    """The command cannot run. The message is one sentence, with the way out."""


class Skipped(Exception):
    """One part cannot run here, and the command goes on. The message says why."""


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = (error.name or module).partition(".")[0]
        if isinstance(error, ModuleNotFoundError):
            raise Refusal(f"{purpose} needs {package}: pip install {package}") from error
        raise Refusal(str(error)) from error


def obstacle(device: str) -> str | None:
    """Why these commands cannot use a device. They reach the GPU through PyTorch."""
    state = gatefuse.backends()[device]
    if state.startswith("unavailable"):
        return state.removeprefix("unavailable: ")
    if device == "cuda":
        try:
            require("gatefuse.torch", "the GPU")
        except Refusal as reason:
            return str(reason)
        if not sys.modules["torch"].cuda.is_available():
            return "this PyTorch sees no GPU: install one that is built for CUDA"
    return None


def progress(text: str) -> None:
    """One line that the next replaces. An empty text clears it."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def table(lines: Sequence[Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(column for line in lines for column in line))
    widths = [max(len(name), *(len(line.get(name, "")) for line in lines)) for name in columns]

    def render(cells: Iterable[str]) -> str:
        first, *others = zip(cells, widths, strict=True)
        return "  ".join([first[0].ljust(first[1]), *(x.rjust(n) for x, n in others)]).rstrip()

    body = (render(line.get(name, "") for name in columns) for line in lines)
    return "\n".join([render(columns), *body])
