"""The tables of bench/ggml.py. Unlike that, this needs no build of ggml."""

from collections import defaultdict

from bench.report import Row, markdown, share_of_copy


def _speedup(result: Row, suffix: str = "") -> str:
    times = result["times"]
    ratio = times[f"ggml{suffix}"]["us"] / times[f"gatefuse{suffix}"]["us"]
    return f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}x"


def nodes(results: list[Row]) -> str:
    groups = defaultdict(list)
    for result in results:
        groups[result["labels"]["op"], result["labels"]["dtype"]].append(result)
    lines = []
    for (op, dtype), group in groups.items():
        first, last = group[0], group[-1]
        line = {"op": op, "dtype": dtype}
        line |= {f"{name} µs": f"{first['times'][name]['us']:.1f}" for name in ("ggml", "gatefuse")}
        for result in group:
            column = "{shape} on {threads}".format(**result["labels"])
            line[column] = f"{_speedup(result)} ({_speedup(result, ', scheduled')})"
        lines.append(line | {"of copy rate": f"{share_of_copy(last):.0%}"})
    return markdown(lines)


def models(results: list[Row]) -> str:
    def rate(time: dict[str, float]) -> str:
        return f"{1e6 / time['us']:.1f} ({time['spread']:.1%})"

    return markdown(
        [
            result["labels"]
            | {f"{name} tokens/s": rate(time) for name, time in result["times"].items()}
            | {"speed-up": _speedup(result)}
            for result in results
        ]
    )


TABLES = {"ggml-nodes": nodes, "ggml-models": models}
