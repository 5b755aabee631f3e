"""The manual's code runs, its links lead somewhere, and what it quotes is current."""

import functools
import re
import subprocess

import pytest

import gatefuse
import gatefuse.jax
import gatefuse.torch
from processes import ROOT, run_code, run_python

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
# transformers takes a folder of that name before it asks the hub.
TINY_CHECKPOINT = """
import os, pathlib, sys
sys.path.insert(0, os.path.abspath("tests/python/torch"))
import tiny_checkpoints
os.chdir(os.environ["FOLDER"])
tiny_checkpoints.save_mxfp4(tiny_checkpoints.plain("gpt_oss"), pathlib.Path("openai/gpt-oss-20b"))
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_code_runs(page, tmp_path):
    code = blocks(page, "python")
    if page.name == "checkpoints.md":
        pytest.importorskip("transformers", "5.27")
        pytest.importorskip("torchao")
        code.insert(0, TINY_CHECKPOINT)
    printed = run_code("\n".join(code), FOLDER=str(tmp_path), HF_HUB_OFFLINE="1")
    for comment in re.findall(r"print\(.*\)  # (.*)", "".join(code)):
        assert comment.strip(". ") in printed
    assert ("on packed MXFP4" in printed) == (page.name == "checkpoints.md")


def test_the_cpp_program_runs(tmp_path):
    (code,) = blocks(DOCS / "c-api.md", "cpp")
    (tmp_path / "main.cpp").write_text(code)
    include, lib = (gatefuse.paths()[name] for name in ("include", "lib"))
    flags = "-std=c++17", f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lgatefuse"
    subprocess.run(["c++", "main.cpp", *flags], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True)
    assert printed == "0.731 3.523\n"  # x * sigmoid(x) * x, for 1 and 2
    assert f"// {printed}" in code


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_link_has_a_target():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_errors_page_quotes_real_messages():
    files = [*ROOT.glob("src/**/*.[ch]*"), *ROOT.glob("python/**/*.py")]
    source = re.sub(r'",?\s+f?"', "", "".join(file.read_text() for file in files))
    messages = prose(DOCS / "errors.md").partition("## Statuses")[0]
    quotes = re.findall(r"^\| `(.+?)` \|", messages, re.MULTILINE)
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in source] == []


def test_the_reference_has_every_public_name():
    header = (ROOT / "include/gatefuse/gatefuse.h").read_text()
    names = {*gatefuse.__all__, *gatefuse.torch.__all__, *gatefuse.jax.__all__} - {"__version__"}
    names |= set(re.findall(r"\bgf_\w+", header))
    page = (DOCS / "reference.md").read_text()
    assert names - set(re.findall(r"^(?:###|\|) `(\w+)`", page, re.MULTILINE)) == set()


def test_the_generated_parts_are_current():
    run_python("-m", "tools.update_docs", "--check")
