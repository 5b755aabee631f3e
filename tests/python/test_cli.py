"""The `gatefuse` command."""

import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import gatefuse
import gatefuse.torch
import oracle
from cases import ACTIVATIONS, inputs
from gatefuse import Activation
from gatefuse._activation import DEFINITIONS
from gatefuse._cli import (
    _parser,
    bench,
    check,
    check_layers,
    formula,
    main,
    measure,
    meta_model,
    model_layer,
    workload,
)
from processes import run_code, run_python

SMALL = "bench", "--width", "16", "--tokens", "2", "--device", "cpu"
SMALL_CONFIG = '{"hidden_act": "silu", "hidden_size": 8}'


@pytest.fixture
def run(capsys, monkeypatch):
    """Returns the exit status, and what was printed to stdout and to stderr."""
    monkeypatch.setattr(measure, "_ROUND_MICROSECONDS", 1)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def without_layers(monkeypatch):
    monkeypatch.setattr(check_layers, "checks", lambda device: [])


def test_info_says_why_a_back_end_is_unavailable():
    printed = run_python("-m", "gatefuse", "info", CUDA_VISIBLE_DEVICES="")
    lines = dict(line.split(maxsplit=1) for line in printed.splitlines())
    assert lines["gatefuse"] == gatefuse.__version__
    assert lines["cpu"] == gatefuse.backends()["cpu"]
    assert lines["cuda"].startswith("unavailable: ")
    assert lines["activations"].split() == gatefuse.activations()


def test_paths_are_those_of_the_installed_files(run):
    files = dict(
        include=["gatefuse/gatefuse.h", "gatefuse/gatefuse.hpp", "dlpack/dlpack.h"],
        lib=["libgatefuse.so"],
        cmake=["gatefuse-config.cmake"],
    )
    assert dict(line.split(maxsplit=1) for line in run("paths")[1].splitlines()) == gatefuse.paths()
    for name, folder in gatefuse.paths().items():
        assert run("paths", name) == (0, f"{folder}\n", "")
        assert all(os.path.isfile(f"{folder}/{file}") for file in files[name])


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_the_stated_formulas_are_the_oracles(act):
    """The docs show the same texts."""
    dy, gate, up = inputs(4000, np.float64)
    gate[:5] = up[5:10] = [0, 1.25, -1.25, 7, -9]
    definition = DEFINITIONS[act.name]
    f = formula.evaluate(definition.gate_formula, gate, act.params)
    v = formula.evaluate(definition.up_formula or "x", up, act.params)
    got = f.value * v.value, dy * f.slope * v.value, dy * f.value * v.slope
    wanted = oracle.forward(act, gate, up), *oracle.backward(act, dy, gate, up)
    for ours, exact in zip(got, wanted, strict=True):
        assert np.all(np.abs(ours - exact.value) <= 1e-9 * exact.size)


@pytest.mark.parametrize("text", ["x +", "gamma(x)", "x % 2", "y", "x.real"])
def test_a_formula_that_cannot_be_read_is_skipped(run, without_layers, monkeypatch, text):
    custom = DEFINITIONS["relu"]._replace(gate_formula=text)
    monkeypatch.setattr(check, "DEFINITIONS", {"relu": custom, "silu": DEFINITIONS["silu"]})
    status, printed, _ = run("check", "--device", "cpu")
    assert (status, printed.splitlines()[-1]) == (0, "7 passed, 1 skipped")


def test_check_passes(run, torch_device):
    status, printed, _ = run("check", "--device", torch_device)
    assert status == 0, printed
    assert printed.count("passed: ") >= len(DEFINITIONS) + 20


def test_check_skips_a_kernel_that_the_device_lacks():
    outcome = check._outcome(lambda: check._product("cpu", "128x128"))
    assert outcome == ("skipped", "this card has no such kernel")


def one_wrong_element(result, factor):
    values = result[-1] if isinstance(result, tuple) else result
    flat = values.reshape(-1)
    flat[int(abs(flat).argmax())] *= factor
    return result


@pytest.mark.parametrize(
    ("owner", "name", "factor", "failures"),
    [
        (gatefuse, "glu_backward", 1.0002, len(DEFINITIONS)),
        (gatefuse, "glu_backward", np.nan, len(DEFINITIONS)),
        (gatefuse.Quantized, "dequantize", 0.7, 5),
        (gatefuse.torch, "gated_linear", 1.02, 1),
    ],
)
def test_check_notices_one_wrong_element(
    run, without_layers, monkeypatch, owner, name, factor, failures
):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: one_wrong_element(original(*a, **k), factor))
    status, printed, _ = run("check", "--device", "cpu")
    assert (status, printed.count("FAILED: ")) == (1, failures)


@pytest.mark.parametrize(
    ("name", "label", "factor"),
    [
        ("gated_mlp", "dense layer", 1.15),
        ("gated_mlp", "LoRA layer", np.nan),
        ("gated_mlp", "FP8 layer", -1),
        ("gated_mlp", "NF4 weights", 1.15),
        ("moe_mlp", "expert layer", 1.15),
        ("moe_mlp", "MXFP4 weights", 1.15),
    ],
)
def test_check_notices_one_wrong_element_of_a_layer(monkeypatch, name, label, factor):
    if label == "NF4 weights":
        pytest.importorskip("bitsandbytes")
    original = getattr(gatefuse.torch, name)

    def spoiled(*arguments, **options):
        y = original(*arguments, **options)
        one_wrong_element(y.detach(), factor)
        return y

    monkeypatch.setattr(gatefuse.torch, name, spoiled)
    assert check._outcome(dict(check_layers.checks("cpu"))[label])[0] == "FAILED"


def save_tiny_config(family, folder):
    sizes = dict(hidden_size=64, intermediate_size=32, moe_intermediate_size=16)
    heads = dict(num_attention_heads=4, num_key_value_heads=4, num_hidden_layers=4)
    config = pytest.importorskip("transformers").AutoConfig.for_model(family, **sizes, **heads)
    config.save_pretrained(folder)
    return "bench", "--config", folder, "--tokens", 1, 3, "--json", folder / "a.json"


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("llama", "LlamaMLP at layers.0.mlp: silu in gated_mlp"),
        ("gpt_oss", "GptOssMLP at layers.0.mlp: clamped_silu in moe_mlp"),
        ("deepseek_v3", "DeepseekV3MoE at layers.3.mlp: silu in moe_mlp"),
    ],
)
def test_bench_times_a_models_own_layer(run, torch_device, tmp_path, family, layer):
    status, printed, _ = run(*save_tiny_config(family, tmp_path), "--device", torch_device)
    saved = json.loads((tmp_path / "a.json").read_text())
    assert (status, layer in printed, saved["layer"].startswith(layer)) == (0, True, True)
    rows = [row for row in saved["results"] if row["work"].startswith("model's layer")]
    assert [list(row["times"]) for row in rows] == [["gatefuse", "eager"]] * 4
    assert len(saved["results"]) == 12


def test_only_one_contender_of_a_models_layer_is_patched(tmp_path):
    save_tiny_config("qwen3_moe", tmp_path)
    config = workload.read_config(tmp_path / "config.json")
    torch.manual_seed(0)
    layer = model_layer.build(meta_model.find(config), 64, "float32", "cpu")
    x, results, ours = torch.randn(1, 5, 64), [], []
    for module in (layer.patched, layer.stock, layer.batched):
        with torch.profiler.profile() as profile:
            results.append(model_layer.output(module, x))
        ours.append(any("gatefuse" in event.name for event in profile.events()))
    assert ours == [True, False, False]
    assert results[1].abs().max() > 1e-5
    torch.testing.assert_close(results, [results[1]] * 3, atol=1e-9, rtol=1e-4)


def test_bench_compiles_both_forms_of_a_models_layer(run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    arguments = *save_tiny_config("qwen3_moe", tmp_path), "--tokens", 1, "--device", "cpu"
    assert run(*arguments, "--compile", "--plot", tmp_path / "a.svg")[0] == 0
    for row in json.loads((tmp_path / "a.json").read_text())["results"][-2:]:
        assert set(row["times"]) == {"gatefuse", "eager", "gatefuse compiled", "compiled"}


@pytest.mark.parametrize(
    ("flags", "reason"), [([], "GB free"), (["--width", 8], "--width overrides the config")]
)
def test_bench_says_why_a_models_layer_is_left_out(run, tmp_path, monkeypatch, flags, reason):
    free = iter([10**9, 1000])  # for the MLP, and then for the layer
    monkeypatch.setattr(model_layer, "free_bytes", lambda device: next(free))
    status, printed, message = run(*save_tiny_config("llama", tmp_path), *flags)
    assert (status, printed.count("\nMLP forward"), "model's layer" in printed) == (0, 4, False)
    assert reason in message


def test_bench_reports_in_three_forms(run, torch_device, tmp_path):
    status, printed, progress = run(
        *("bench", "--width", 16, "--depth", 8, "--tokens", 1, 5, "--device", torch_device),
        *("--act", "situ:beta1=4,beta2=25", "--dtype", "float32"),
        *("--json", tmp_path / "a.json", "--plot", tmp_path / "a.png"),
    )
    assert (status, progress.count(" of 8: ")) == (0, 8)
    saved = json.loads((tmp_path / "a.json").read_text())
    assert [saved[key] for key in ("act", "width", "depth")] == ["situ:beta1=4,beta2=25", 16, 8]
    assert [row["tokens"] for row in saved["results"]] == [1] * 4 + [5] * 4
    assert list(saved["results"][0]["times"]) == ["gatefuse", "eager", "copy"]
    for row, line in zip(saved["results"], printed.splitlines()[-8:], strict=True):
        assert line.startswith(row["work"])
        assert f"{row['times']['eager']['us']:,.1f}" in line
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "timed"), [([], 2), (["--no-gated"], 2), (["--dtype", "float32"], 0)], ids=str
)
def test_bench_times_mma_sync_on_a_card_that_it_is_for(run, monkeypatch, tmp_path, flags, timed):
    monkeypatch.setattr(measure, "_leaves_mma_sync_unused", lambda device: True)
    shape = "--width", 256, "--depth", 64, "--tokens", 200, 1
    files = "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png"
    status, printed, _ = run("bench", *shape, *files, *flags)
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    assert (status, sum("mma.sync" in row["times"] for row in rows)) == (0, timed)
    assert ("GATEFUSE_MMA_SYNC=1" in printed) == (timed > 0)


@pytest.mark.parametrize(
    ("forced", "ending"),
    [
        ((50, 80), "1.25x to 2.00x as fast as it is now, so setting GATEFUSE_MMA_SYNC=1 pays."),
        ((50, 125), "pays only in some rows."),
        ((99, 125), "does not pay."),
    ],
)
def test_bench_says_whether_mma_sync_pays(forced, ending):
    results = [{"times": {"gatefuse": {"us": 100}, "mma.sync": {"us": time}}} for time in forced]
    assert bench._advice(results).endswith(ending)


def test_bench_writes_through_a_link_and_into_a_pipe(run, tmp_path):
    file, link, pipe = (tmp_path / name for name in ("file", "link", "pipe"))
    link.symlink_to(file)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert [run(*SMALL, "--json", path)[0] for path in (link, pipe)] == [0, 0]
        assert (link.is_symlink(), pipe.is_fifo()) == (True, True)
        assert [json.loads(text)["width"] for text in (file.read_text(), reader.read())] == [16, 16]


def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = [sys.executable, "-m", "gatefuse", "info"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, check=False)
    assert (done.returncode, done.stderr) == (141, b"")


def test_bench_can_compile_the_peer(run):
    assert "compiled us" in run(*SMALL, "--compile")[1]


def test_bench_keeps_what_it_measured_before_memory_ran_out(run, tmp_path):
    status, _, message = run(*SMALL, "--tokens", 2, 2**44, "--json", tmp_path / "a.json")
    assert status == 2
    assert message.endswith("too little memory for this shape. Use fewer tokens.\n")
    assert len(json.loads((tmp_path / "a.json").read_text())["results"]) == 2

    (tmp_path / "a.json").write_text("an earlier run")
    assert run(*SMALL, "--tokens", 2, 2**44, "--json", tmp_path / "a.json")[0] == 2
    assert (tmp_path / "a.json").read_text() == "an earlier run"


@pytest.mark.parametrize("config", ["config.json", ".", "link.json"])
@pytest.mark.parametrize("output", ["--json=config.json", "--json=./link.json", "--plot=link.svg"])
def test_no_output_replaces_the_config(run, tmp_path, monkeypatch, config, output):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.json").write_text(SMALL_CONFIG)
    for name in ("link.json", "link.svg"):
        (tmp_path / name).symlink_to("config.json")
    status, _, message = run(*SMALL, "--config", config, output)
    assert (status, (tmp_path / "config.json").read_text()) == (2, SMALL_CONFIG)
    assert "the config that is being read" in message


def test_a_config_in_the_home_of_nobody(run):
    status, _, message = run(*SMALL, "--config", "~nouser/config.json")
    assert status == 2
    assert "cannot read ~nouser/config.json" in message


def test_a_configs_alpha(tmp_path):
    config = dict(hidden_act="swigluoai", hidden_size=8, swiglu_alpha=1.5, swiglu_limit=6)
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = _parser().parse_args([*SMALL, "--config", str(tmp_path)])
    assert workload.read(arguments).act == Activation("clamped_silu", limit=6, alpha=1.5, offset=1)


@pytest.mark.parametrize(
    ("family", "act", "width", "depth", "gated"),
    [
        ("llama", Activation("silu"), 11008, 4096, True),
        ("gemma3", Activation("gelu_tanh"), 9216, 2304, True),
        ("modernbert", Activation("gelu_erf"), 1152, 768, True),
        ("qwen3_moe", Activation("silu"), 768, 2048, True),
        ("llama4", Activation("silu"), 8192, 5120, True),
        ("phi3", Activation("silu"), 8192, 3072, True),
        ("bert", Activation("gelu_erf"), 3072, 768, False),
        ("gpt_neox", Activation("gelu_erf"), 24576, 6144, False),
        ("nemotron_h", Activation("relu2"), 7688, 4096, False),
        ("t5", Activation("relu"), 2048, 512, False),
        ("gpt2", Activation("gelu_tanh"), 3072, 768, False),
        ("falcon", Activation("gelu_erf"), 18176, 4544, False),
        ("whisper", Activation("gelu_erf"), 1536, 384, False),
        ("lfm2", Activation("silu"), 8192, 2560, True),
        ("gpt_oss", Activation("clamped_silu", limit=7, alpha=1.702, offset=1), 2880, 2880, True),
    ],
)
def test_real_configs(tmp_path, family, act, width, depth, gated):
    pytest.importorskip("transformers").AutoConfig.for_model(family).save_pretrained(tmp_path)

    def read(*arguments):
        return workload.read(_parser().parse_args(["bench", "--config", *map(str, arguments)]))[:5]

    file = tmp_path / "config.json"
    assert read(tmp_path) == (act, width, depth, gated, file)
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    flags = "--width", 8, "--act", "GLU", "--gated"
    assert read(file, *flags) == (Activation("sigmoid"), 8, depth, True, file)


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        (dict(model_type="t5", feed_forward_proj="gated-gelu"), ("gelu_tanh", 2048, 512, True)),
        (
            dict(model_type="llava", text_config=dict(model_type="llama", num_hidden_layers=1)),
            ("silu", 11008, 4096, True),
        ),
    ],
)
def test_a_config_may_leave_out_its_defaults(tmp_path, config, wanted):
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = workload.read(_parser().parse_args(["bench", "--config", str(tmp_path)]))
    assert (job.act.name, job.width, job.depth, job.gated) == wanted


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (dict(num_hidden_layers=10**6), "it has more than 1000 layers"),
        (dict(hidden_act="SiLU"), "KeyError: 'SiLU'"),
    ],
)
def test_why_transformers_cannot_build_a_model(run, tmp_path, changes, reason):
    config = dict(model_type="llama", hidden_act="silu", hidden_size=32, intermediate_size=16)
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    status, _, message = run(*SMALL, "--config", tmp_path)
    assert (status, reason in message) == (0, True)


@pytest.mark.parametrize("flags", [[], ["--no-gated"]])
def test_an_ungated_model_is_timed_as_one(run, tmp_path, monkeypatch, flags):
    for name in ("glu", "gated_mlp"):
        monkeypatch.setattr(gatefuse.torch, name, None)
    config = dict(dense_act_fn="relu", d_model=8, is_gated_act=bool(flags))
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, printed, _ = run(*SMALL, "--config", tmp_path, *flags, "--json", tmp_path / "a.json")
    assert (status, printed.count("\nMLP forward")) == (0, 2)
    assert json.loads((tmp_path / "a.json").read_text())["gated"] is False


@pytest.mark.parametrize("family", ["bert", "no_such_model"])
def test_a_guess_that_a_model_is_gated_is_announced(run, tmp_path, monkeypatch, family):
    if family == "bert":
        monkeypatch.setitem(sys.modules, "transformers", None)
    config = dict(model_type=family, hidden_act="gelu", hidden_size=8, intermediate_size=16)
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, printed, message = run(*SMALL, "--config", tmp_path)
    assert (status, "gated True" in printed) == (0, True)
    assert "It is timed as gated; --no-gated" in message


@pytest.mark.parametrize("name", ["silu", "swish", "swiglu"])
def test_a_configs_limit(tmp_path, name):
    config = dict(hidden_act=name, hidden_size=8, swiglu_limit=6)
    (tmp_path / "config.json").write_text(json.dumps(config))
    arguments = _parser().parse_args([*SMALL, "--config", str(tmp_path)])
    assert workload.read(arguments).act == Activation("clamped_silu", limit=6)


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["bench"], None, "give a shape with --width"),
        (["bench", "--width", "0"], None, "'0' is not a positive whole number"),
        ([*SMALL, "--act", "gelu"], None, "gelu_erf, gelu_tanh"),
        ([*SMALL, "--act", "situ"], None, "needs its parameter beta1, which has no default. Write"),
        ([*SMALL, "--act", "situ:4"], None, "write its parameters as in"),
        ([*SMALL, "--act", "step_silu:limit=7", "--no-gated"], None, "has no ungated form"),
        (["paths", "bin"], None, "invalid choice: 'bin'"),
        ([*SMALL, "--json", "missing/a.json"], None, "--json is missing/a.json"),
        ([*SMALL, "--json", "config.json/a.json"], SMALL_CONFIG, "--json is config.json/a.json"),
        (["bench", "--width", 10**20], None, "more than a tensor can hold"),
        (["bench", "--width", 10**12, "--tokens", 10**12], None, "too little memory"),
        ([*SMALL, "--plot", "a.bmp"], None, "one of .png, .svg, .pdf"),
        (["bench", "--config", "missing.json"], None, "cannot read missing.json: No such file"),
        (["bench"], "{", "it is not JSON"),
        (["bench"], "[]", "holds a list"),
        (["bench"], '{"peft_type": "LORA"}', "it is no model's config"),
        (["bench"], f'{{"hidden_act": "silu", "d_model": 8, "d_ff": {10**30}}}', "for its weights"),
        (["bench"], '{"hidden_act": "xielu"}', "hidden_act is 'xielu'. Pass --act."),
        (["bench"], '{"hidden_act": "silu"}', "none of moe_intermediate_size"),
        (["bench"], '{"hidden_act": "silu", "d_ff": [1, 2]}', "d_ff is [1, 2], not one size"),
    ],
)
def test_bad_input_names_its_cause(run, tmp_path, monkeypatch, arguments, config, message):
    monkeypatch.chdir(tmp_path)
    if config is not None:
        (tmp_path / "config.json").write_text(config)
        arguments = [*arguments, "--config", tmp_path]
    status, printed, error = run(*arguments)
    assert (status, printed) == (2, "")
    assert message in error


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("command", [["check"], SMALL])
def test_a_device_that_was_asked_for_must_be_there(run, command):
    status, _, error = run(*command, "--device", "cuda")
    assert status == 2
    assert "cuda is unavailable: " in error


def test_without_matplotlib_nothing_is_measured(run, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run(*SMALL, "--plot", tmp_path / "a.png") == (
        2,
        "",
        "gatefuse bench: --plot needs matplotlib: pip install matplotlib\n",
    )


def test_without_pytorch():
    printed = run_code("""
        import contextlib, sys
        sys.modules["torch"], sys.stderr = None, sys.stdout
        from gatefuse._cli import main
        for command in ("info", "check --device cpu", "bench --width 8"):
            with contextlib.suppress(SystemExit):
                main(command.split())
    """)
    assert printed.splitlines()[-4:] == [
        "  unfused product          skipped: a product needs torch: pip install torch",
        "  layers                   skipped: a layer needs torch: pip install torch",
        f"{len(DEFINITIONS) + 5} passed, 2 skipped",
        "gatefuse bench: this command needs torch: pip install torch",
    ]


def test_a_formula_keeps_the_tail_of_softplus():
    x = np.float64([-80, 0, 30])
    got = formula.evaluate("log(1 + exp(x))", x, {})
    np.testing.assert_allclose([got.value, got.slope], [np.logaddexp(0, x), 1 / (1 + np.exp(-x))])
