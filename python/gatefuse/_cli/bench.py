"""gatefuse bench: checks what it was asked, measures, and reports."""

import io
import itertools
import json
import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gatefuse
from gatefuse._cli import workload
from gatefuse._cli.terminal import Refusal, Skipped, obstacle, progress, require, table

Result = dict[str, Any]

_TOKENS = {"cuda": [1, 512, 8192], "cpu": [1, 64]}
_NOISE = 1.02
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


def _is_stream(path: Path) -> bool:
    """Such as a pipe or a terminal, which must be written to and never replaced."""
    return os.path.exists(path) and not (path.is_file() or path.is_dir())


def _is_same(first: Path | None, second: Path | None) -> bool:
    if first is None or second is None:
        return False
    return os.path.realpath(first) == os.path.realpath(second)


def _can_write(path: Path) -> bool:
    if _is_stream(path):
        return os.access(path, os.W_OK)
    folder = os.path.dirname(os.path.realpath(path))
    return not os.path.isdir(path) and os.path.isdir(folder) and os.access(folder, os.W_OK)


def _check_outputs(arguments: Namespace, config: Path | None) -> None:
    """Before the minutes of measuring."""
    paths = {flag: getattr(arguments, flag) for flag in ("json", "plot")}
    for flag, path in paths.items():
        if path is not None and not _can_write(path):
            raise Refusal(f"--{flag} is {path}; it must be a file in a folder that can be written.")
        if _is_same(path, config):
            raise Refusal(f"--{flag} is {path}, the config that is being read. Name another file.")
    if paths["plot"] is not None:
        if paths["plot"].suffix.lower() not in _PLOT_SUFFIXES or _is_same(*paths.values()):
            suffixes = ", ".join(_PLOT_SUFFIXES)
            raise Refusal(f"--plot is {paths['plot']}; it must be its own file, one of {suffixes}.")
        require("matplotlib", "--plot")


def _write(path: Path, content: bytes) -> None:
    """A file is written whole or not at all, and a link to it stays a link."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        if _is_stream(path):
            path.write_bytes(content)
        else:
            partial.write_bytes(content)
            partial.replace(target)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}.") from error
    finally:
        if os.path.exists(partial):
            partial.unlink()


def _line(result: Result) -> dict[str, str]:
    times = {name: time["us"] for name, time in result["times"].items()}
    line = {"work": result["work"], "tokens": str(result["tokens"])}
    line |= {f"{name} us": f"{time:,.1f}" for name, time in times.items()}
    ours = min(time for name, time in times.items() if name.startswith("gatefuse"))
    if others := [time for name, time in times.items() if name in ("eager", "compiled")]:
        line["speed-up"] = f"{min(others) / ours:.2f}x"
    line["spread"] = f"{result['times']['gatefuse']['spread']:.0%}"
    return line


def _advice(results: Sequence[Result]) -> str:
    """Whether to force the mma.sync kernel, if it was timed."""
    all_times = [result["times"] for result in results if "mma.sync" in result["times"]]
    gains = [times["gatefuse"]["us"] / times["mma.sync"]["us"] for times in all_times]
    if not gains:
        return ""
    pays = [gain > _NOISE for gain in gains]
    verdict = "pays" if all(pays) else "pays only in some rows" if any(pays) else "does not pay"
    return (
        f"\n\nWith mma.sync, the MLP is {min(gains):.2f}x to {max(gains):.2f}x as fast as it is "
        f"now, so setting GATEFUSE_MMA_SYNC=1 {verdict}."
    )


def _plot(title: str, results: Sequence[Result], suffix: str) -> bytes:
    figure = require("matplotlib.figure", "--plot").Figure(layout="constrained")
    works = list(dict.fromkeys(result["work"] for result in results))
    figure.set_size_inches(10, 1.6 * len(works) + 0.5)
    figure.suptitle(title, fontsize="medium", wrap=True)
    colours = {"gatefuse": "C0", "eager": "C1", "compiled": "C2", "copy": "0.7"}
    colours |= {"gatefuse compiled": "C9", "mma.sync": "C4"}
    for axes, work in zip(figure.subplots(len(works) // 2, 2).flat, works, strict=True):
        rows = [result for result in results if result["work"] == work]
        names = [name for name in rows[0]["times"] if all(name in row["times"] for row in rows)]
        for index, name in enumerate(names):
            places = [row + (index + 0.5) / (len(names) + 1) for row in range(len(rows))]
            shares = [row["times"][name]["us"] / row["times"]["gatefuse"]["us"] for row in rows]
            axes.bar(places, shares, 1 / (len(names) + 1), label=name, color=colours[name])
        middle = len(names) / 2 / (len(names) + 1)
        axes.set_xticks([row + middle for row in range(len(rows))], [row["tokens"] for row in rows])
        axes.set(title=work, xlabel="tokens", ylabel="time, as a multiple of gatefuse's")
        axes.margins(y=0.25)
        axes.legend(fontsize="small", ncols=len(names), loc="upper center")
    content = io.BytesIO()
    figure.savefig(content, format=suffix.lstrip(".").lower())
    return content.getvalue()


def _check_weights_fit(job: workload.Workload, itemsize: int, device: str) -> None:
    """With their gradients. Fewer tokens would not help."""
    from gatefuse._cli import model_layer

    needed = 2 * (2 + job.gated) * job.width * (job.depth or 0) * itemsize
    if needed > (free := model_layer.free_bytes(device)):
        raise Refusal(
            f"an MLP of {job.depth} x {job.width} needs {needed / 1e9:,.1f} GB for its weights, "
            f"and {device} has {free / 1e9:.1f} GB free. Pass a smaller --width or --depth."
        )


def _own_layer(job: workload.Workload, device: str, arguments: Namespace) -> Any:
    """The layer of the model that --config names. Without one, the rest is still worth timing."""
    from gatefuse._cli import model_layer

    if job.config is None or job.depth is None:
        return None
    try:
        if isinstance(job.layer, str):
            raise Skipped(job.layer)
        for flag in ("width", "depth", "act", "gated"):
            if getattr(job.layer, flag) not in (None, getattr(job, flag)):
                raise Skipped(f"--{flag} overrides the config")
        return model_layer.build(job.layer, job.depth, arguments.dtype, device)
    except Skipped as reason:
        print(f"The model's own layer is not timed: {reason}.", file=sys.stderr)
        return None


def _measure(
    job: workload.Workload, layer: Any, device: str, arguments: Namespace, results: list[Result]
) -> None:
    """Adds each token count's results whole, so that what is done outlives a failure or Ctrl-C."""
    from gatefuse._cli import measure

    counts, works = arguments.tokens or _TOKENS[device], measure.works(job, layer is not None)
    for tokens in counts:
        times = measure.measure(job, tokens, arguments.dtype, device, arguments.compile)
        if layer is not None:
            times = itertools.chain(times, measure.measure_layer(layer, tokens, arguments.compile))
        measured = []
        for index, work in enumerate(works, len(results) + 1):
            progress(f"{index} of {len(counts) * len(works)}: {work}, tokens: {tokens}")
            measured.append({"work": work, "tokens": tokens, "times": next(times)})
        results += measured


def _report(
    setting: Mapping[str, Any], results: Sequence[Result], arguments: Namespace, finished: bool
) -> None:
    title = ", ".join(f"{key} {value}" for key, value in setting.items() if value is not None)
    print(f"{title}\nMedians of wall-clock time, Python included.")
    print("The spread is the interquartile range of gatefuse's times.\n")
    print(table([_line(result) for result in results]) + _advice(results), flush=True)

    def may_write(path: Path | None) -> bool:
        """The rest of a run that failed is worth less than an earlier one's results."""
        return path is not None and (finished or not path.is_file())

    if may_write(arguments.json):
        _write(arguments.json, json.dumps({**setting, "results": results}, indent=1).encode())
    if may_write(arguments.plot):
        _write(arguments.plot, _plot(title, results, arguments.plot.suffix))


def run(arguments: Namespace) -> int:
    job = workload.read(arguments)
    _check_outputs(arguments, job.config)
    api, torch = require("gatefuse.torch", "this command"), require("torch", "this command")
    device = arguments.device or ("cpu" if obstacle("cuda") else "cuda")
    if reason := obstacle(device):
        raise Refusal(f"{device} is unavailable: {reason}")
    _check_weights_fit(job, getattr(torch, arguments.dtype).itemsize, device)
    params = ",".join(f"{key}={value:g}" for key, value in job.act.params.items())
    setting = {
        "act": f"{job.act.name}:{params}".rstrip(":"),
        "gated": job.gated,
        "width": job.width,
        "depth": job.depth,
        "dtype": arguments.dtype,
        "device": f"{device} ({gatefuse.backends()[device]})",
        "threads": api.get_num_threads() if device == "cpu" else None,
        "gatefuse": gatefuse.__version__,
        "torch": str(torch.__version__),
    }
    results: list[Result] = []
    finished = False
    try:
        if layer := _own_layer(job, device, arguments):
            setting["layer"] = layer.description
        _measure(job, layer, device, arguments, results)
        finished = True
    except RuntimeError as error:
        too_large = "allocate" in str(error) or "size calculation overflowed" in str(error)
        if not (too_large or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise Refusal(
            f"{device} has too little memory for this shape. Use fewer tokens."
        ) from error
    finally:
        progress("")
        if results:
            _report(setting, results, arguments, finished)
    return 0
