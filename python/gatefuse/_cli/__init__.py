"""The `gatefuse` command. Each subcommand loads what it needs only when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from gatefuse import __version__, _paths
from gatefuse._cli.terminal import Refusal


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    if int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text} is more than a tensor can hold")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gatefuse", description="Gated activations for GPU and CPU.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"gatefuse {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    command("info", "Show the back ends, and why one is unavailable.")
    where = command("paths", "Show where the C headers, the library and the CMake package are.")
    where.add_argument("folder", nargs="?", choices=list(_paths.paths()), help="print it alone")
    check = command("check", "Verify this machine's results against float64.")
    check.add_argument("--device", choices=["cpu", "cuda"], help="by default, all that can run")

    bench = command("bench", "Time your own shapes, or a model's, against PyTorch and a copy.")
    bench.add_argument(
        "--config",
        help="a model's config.json, its folder, or its name on the hub; adds its own layer",
    )
    bench.add_argument("--width", type=_count, help="the intermediate size")
    bench.add_argument("--depth", type=_count, help="the hidden size; adds the whole MLP")
    bench.add_argument("--tokens", type=_count, nargs="+", help="one or more row counts")
    bench.add_argument("--act", help="such as silu (the default), or situ:beta1=4,beta2=25")
    bench.add_argument(
        "--gated",
        action=argparse.BooleanOptionalAction,
        help="by default it is, or as the model is",
    )
    bench.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    bench.add_argument("--device", choices=["cpu", "cuda"], help="by default, the GPU if it can")
    bench.add_argument("--compile", action="store_true", help="also time torch.compile")
    bench.add_argument("--json", type=Path, metavar="FILE", help="write the results")
    bench.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as PNG, SVG or PDF")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with 1 if a check fails, and with 2 if the command cannot run."""
    arguments = _parser().parse_args(argv)
    try:
        status = importlib.import_module(f"gatefuse._cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
        sys.exit(status)
    except BrokenPipeError:  # as into `head`; Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Refusal as reason:
        print(f"gatefuse {arguments.command}: {reason}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
