"""A back end that cannot work says why, and its host carries on without it."""

import subprocess
import sys

import pytest
from ggml_host import BACKEND, BUILD, run

from processes import ROOT

# ggml's log is off, as it is in llama-bench. Prints whether the device is there.
LOAD = """
import ctypes, sys
ggml = ctypes.CDLL(sys.argv[1] + "/libggml.so")
silence = ctypes.CFUNCTYPE(None)(lambda: None)
ggml.ggml_log_set(silence, None)
ggml.ggml_backend_load_all_from_path(sys.argv[1].encode())
ggml.ggml_backend_dev_by_name.restype = ctypes.c_void_p
print(ggml.ggml_backend_dev_by_name(b"gatefuse") is not None)
"""


def variant(name):
    return BACKEND.with_stem(f"{BACKEND.stem}-{name}")


def load(host, backend, **environment):
    folder = BUILD / host / "build/bin"
    result = run(sys.executable, "-c", LOAD, folder, backend=backend, **environment)
    return result.stdout == "True\n", result.stderr


def refusal(host, backend, **environment):
    in_use, message = load(host, backend, **environment)
    assert not in_use
    assert message.startswith("gatefuse: the ggml back end is not in use: ")
    return message


@pytest.mark.parametrize(
    ("host", "backend"),
    [("pinned", BACKEND), ("older", variant("older")), ("pinned", variant("no-commit"))],
)
def test_the_right_host_loads_it_quietly(host, backend):
    assert load(host, backend) == (True, "")


@pytest.mark.parametrize(
    ("host", "backend", "built_for", "found"),
    [
        ("older", BACKEND, "1.0.0 (commit f5e6915)", "ggml 0.25.3 (commit "),
        ("pinned", variant("older"), "0.25.3", "ggml 1.0.0 (commit f5e6915)"),
        ("older", variant("no-commit"), "1.0.0,", "ggml 0.25.3"),
        ("oldest", BACKEND, "1.0.0", "a ggml without ggml_version"),
        (
            "pinned",
            variant("other-commit"),
            "1.0.0 (commit 0123456)",
            "ggml 1.0.0 (commit f5e6915)",
        ),
    ],
)
def test_another_ggml_is_named(host, backend, built_for, found):
    message = refusal(host, backend)
    assert f"built for ggml {built_for}" in message
    assert f"this program has {found}" in message
    assert "build both from one source; see GGML_SOURCE_DIR" in message


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ("moved-op", "other GLU nodes"),
        ("moved-field", "other GLU nodes"),
        ("device-table", "another interface for back ends"),
        ("backend-table", "another interface for back ends"),
        ("api-version", "another interface for back ends"),
    ],
)
def test_a_change_within_one_version_is_found(edit, reason):
    assert reason in refusal("pinned", variant(edit))


def test_a_program_that_exports_no_ggml():
    """As with a static ggml, the caller of the entry point has none of its functions."""
    code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).ggml_backend_init())"
    result = run(sys.executable, "-c", code, BACKEND)
    assert result.stdout == "0\n"
    assert "BUILD_SHARED_LIBS=ON" in result.stderr


@pytest.mark.parametrize("name", ["GATEFUSE_GGML_NODES", "GATEFUSE_CPU_TARGET"])
def test_a_bad_setting_is_named(name):
    assert f'{name} is "every"' in refusal("pinned", BACKEND, **{name: "every"})


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "has no src/ggml-backend-impl.h"),
        (BUILD / "pinned/vendor/llama.cpp", "has no src/ggml-backend-impl.h"),
        (BUILD / "oldest/vendor/llama.cpp/ggml", "is older than"),
    ],
)
def test_cmake_refuses_an_unusable_source(tmp_path, source, reason):
    command = ["cmake", "-S", ROOT / "bindings/ggml", "-B", tmp_path, f"-DGGML_SOURCE_DIR={source}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert reason in " ".join(result.stderr.split())
