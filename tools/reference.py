"""Makes the text of docs/reference.md from the Python package and the C header."""

import importlib
import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.report import markdown

MODULES = "gatefuse.torch", "gatefuse", "gatefuse.jax"
HEADER = "include/gatefuse/gatefuse.h"

_INTRODUCTION = """\
# API reference

`python -m tools.update_docs` writes this page from the source. It covers [Python](#python) and
[C](#c). In names and comments, *depth* is the axis that a GEMM sums over, usually the hidden
size, and *width* is the intermediate size. *Dead rows* belong to no expert, and *live rows* to
one.

## Python

`gatefuse.torch` takes PyTorch tensors, `gatefuse` takes NumPy arrays, and `gatefuse.jax` takes
JAX arrays. An entry describes the first module that has the name, and then adds what the others
say differently. `**extras` stands for `quant`, `bias`, `row_scale`, `row_counts` and
`row_offsets`, which [Quantized outputs](quantization.md) explains."""
# A comment that ends on the line before a declaration belongs to it.
_COMMENT = r"(?:/\*((?:(?!\*/).)*)\*/\n)?"
_FUNCTION = re.compile(rf"^{_COMMENT}GF_API ([^;]*?(gf_\w+)\([^;]*;)", re.DOTALL | re.MULTILINE)
_TYPE = re.compile(
    rf"^{_COMMENT}typedef (?:(?:struct|enum) (gf_\w+) \{{(.*?)\n\}}|\w+ \(\*(gf_\w+)\))",
    re.DOTALL | re.MULTILINE,
)


def _one_line(text: str) -> str:
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", " ".join(text.split()))


def _wrap(code: str) -> str:
    """Breaks lines only after commas."""
    joined = re.sub(r"(?<!,) ", "\0", code)
    return textwrap.fill(joined, 100, subsequent_indent="    ").replace("\0", " ")


def _paragraphs(item: Any) -> Iterator[str]:
    """A docstring as Markdown. The entries under a heading such as "Args:" become a list."""
    for paragraph in (inspect.getdoc(item) or "").split("\n\n"):
        heading, _, body = paragraph.partition(":\n")
        if heading in ("Args", "Attributes"):
            entries = re.findall(
                r"^ {4,8}([\w, ]+): (.*(?:\n {8}(?!\w+: ).*)*)", body, re.MULTILINE
            )
            yield from (f"- `{names}`: {_one_line(text)}" for names, text in entries)
        elif paragraph:
            yield _one_line(paragraph)


def _signature(name: str, item: Any) -> str:
    """Without annotations, which each version of Python prints differently."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(item).parameters.values()
        if each.name != "self"
    ]
    text = re.sub(r"<class '(.+?)'>", r"\1", f"{name}{inspect.Signature(parameters)}")
    return _wrap(text.replace("<factory>", "..."))


def _members(kind: type) -> Iterator[str]:
    """Its own properties and methods that have a docstring."""
    for name, member in inspect.getmembers(kind):
        function = member.fget if isinstance(member, property) else member
        is_ours = inspect.isfunction(function) and function.__module__.startswith("gatefuse")
        if is_ours and function.__doc__ and not name.startswith("_"):
            label = name if isinstance(member, property) else _signature(name, function)
            yield f"- `{label}`: {_one_line(function.__doc__)}"


def _entry(name: str, items: dict[str, Any]) -> Iterator[str]:
    yield f"### `{name}`"
    yield f"In {', '.join(f'`{module}`' for module in items)}."
    seen: list[str] = []
    for module, item in items.items():
        parts = [f"```text\n{_signature(name, item)}\n```", *_paragraphs(item)]
        parts += _members(item) if inspect.isclass(item) else ()
        new = [part for part in parts if part not in seen]
        if new and seen:
            yield f"In `{module}`:"
        yield from new
        seen += new


def _python() -> Iterator[str]:
    names: dict[str, dict[str, Any]] = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            if callable(item := getattr(module, name)):
                names.setdefault(name, {})[module.__name__] = item
    order = sorted(names, key=lambda name: (name.lower(), name))
    yield ", ".join(f"[`{name}`](#{name.lower()})" for name in order)
    for name in order:
        yield from _entry(name, names[name])


def _compat() -> Iterator[str]:
    yield "### `gatefuse.compat`"
    yield "These have the arguments of [the functions that they replace](integrations.md)."
    package, lines = importlib.import_module("gatefuse.compat"), []
    for each in pkgutil.iter_modules(package.__path__):
        if each.name.startswith("_"):
            continue
        names = importlib.import_module(f"gatefuse.compat.{each.name}").__all__
        lines.append({"module": f"`{each.name}`", "names": ", ".join(f"`{n}`" for n in names)})
    yield markdown(lines)


def _comment(text: str) -> list[str]:
    """Its paragraphs, but for tables, which are indented."""
    paragraphs = re.sub(r"\n \* ?", "\n", text).strip().split("\n\n")
    return [_one_line(each) for each in paragraphs if each and not each.startswith("  ")]


def _c(header: str) -> Iterator[str]:
    yield "## C"
    yield f"[gatefuse.h](../{HEADER}) declares these, and [a guide](c-api.md) shows them in use."
    for comment, declaration, name in _FUNCTION.findall(header):
        code = _wrap(" ".join(declaration.split()))
        yield from (f"### `{name}`", f"```c\n{code}\n```", *_comment(comment))
    yield "### Types"
    yield "The header describes each member."
    lines = []
    for comment, name, body, callback in _TYPE.findall(header):
        code = re.sub(r"/\*.*?\*/", "", body, flags=re.DOTALL)
        members = re.findall(r"(\w+)(?:\[\w+\])?(?:;| =)", code)
        lines.append(
            {
                "type": f"`{name or callback}`",
                "meaning": "".join(_comment(comment)[:1]),
                "members": ", ".join(f"`{each}`" for each in members if each != "struct_size"),
            }
        )
    yield markdown(lines)


def page(root: Path) -> str:
    parts = _INTRODUCTION, *_python(), *_compat(), *_c((root / HEADER).read_text())
    return re.sub(r"(?m)^(- .*\n)\n(?=- )", r"\1", "\n\n".join(parts)) + "\n"
