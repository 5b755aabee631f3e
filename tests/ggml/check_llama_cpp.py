"""The back end in ggml's own test program, and in llama.cpp."""

import csv
import itertools
import re
from collections import Counter

import ggml_models
import numpy as np
import pytest
from ggml_host import BACKEND, BUILD, VARIANTS, run

LAYERS, WIDTH, PROMPT_TOKENS, STEPS = 3, 1024, 96, 4


def nodes_run(result):
    return sum(map(int, re.findall(r"gatefuse: ran (\d+) GLU nodes", result.stderr)))


def test_backend_ops():
    program = BUILD / "pinned/build/bin/test-backend-ops"
    arguments = "test", "-b", "gatefuse", "-o", ",".join(VARIANTS), "--output", "csv"
    result = run(program, *arguments, backend=BACKEND, GATEFUSE_GGML_NODES="all")
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [row for row in rows if (row["supported"], row["error_message"]) != ("1", "")] == []
    assert nodes_run(result) == len(rows)

    wanted = {
        (op, f"type={dtype},ne_a={shape},v={view},{form}")
        for op, dtype, shape, view, form in itertools.product(
            (name for name, act in VARIANTS.items() if act != "clamped_silu"),
            ("f32", "f16", "bf16"),
            ("[128,2,2,2]", "[5,7,11,13]"),
            (0, 1),
            ("swapped=0", "swapped=1", "split"),
        )
    }
    assert wanted <= {(row["op_name"], row["op_params"]) for row in rows}
    others = Counter(row["op_name"] for row in rows) - Counter(op for op, _ in wanted)
    assert others == {"SWIGLU_OAI": 24, "SWIGLU_CLAMP": 12}


def run_model(folder, **settings):
    """Returns every token's logits, and the number of nodes that gatefuse ran."""
    arguments = folder / "model.gguf", 2, PROMPT_TOKENS, STEPS, folder / "logits"
    result = run(BUILD / "tests/run_model", *arguments, **settings)
    logits = np.fromfile(folder / "logits", np.float32)
    assert np.isfinite(logits).all()
    return logits.reshape(PROMPT_TOKENS + STEPS, ggml_models.WORDS), nodes_run(result)


# The logits are about 1 in size. ggml's tanh GELU rounds its input and output to F16, by up to
# 2^-11 each; in SwiGLU the two differ only by FP32's roundings.
@pytest.mark.parametrize(
    ("architecture", "tolerance"), [("llama", 2e-5), ("phi3", 2e-5), ("gemma", 2e-3)]
)
def test_a_model_gives_the_same_logits(tmp_path, architecture, tolerance):
    ggml_models.write(tmp_path / "model.gguf", architecture, LAYERS, 128, WIDTH)
    theirs, count = run_model(tmp_path)
    assert count == 0
    ours, count = run_model(tmp_path, backend=BACKEND, GATEFUSE_GGML_NODES="all")
    assert count == LAYERS * (1 + STEPS)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)
    assert not np.array_equal(ours, theirs)


def test_a_model_needs_no_switch(tmp_path):
    ggml_models.write(tmp_path / "model.gguf", "gemma", LAYERS, 128, 16384)
    assert run_model(tmp_path, backend=BACKEND)[1] == LAYERS * (1 + STEPS)


@pytest.mark.parametrize("backend", [BACKEND, BACKEND.with_stem("libggml-gatefuse-older")])
def test_declining_or_refusing_changes_nothing(tmp_path, backend):
    ggml_models.write(tmp_path / "model.gguf", "llama", LAYERS, 128, 64)
    ours, count = run_model(tmp_path, backend=backend)
    assert count == 0
    np.testing.assert_array_equal(ours, run_model(tmp_path)[0])
