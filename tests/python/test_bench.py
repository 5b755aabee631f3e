"""The benchmarks that need no GPU kernel run, at a toy's size. Nothing here looks at a time."""

import json

import pytest
import torch

from bench import adapters, decode, host, models, report
from gatefuse._cli.timing import on_host
from processes import run_python
from tools import update_docs


@pytest.fixture(autouse=True)
def toys(monkeypatch):
    small = dict(vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=1)
    few = dict(num_experts=8, moe_intermediate_size=16, head_dim=8)
    configs = {name: config | small | few for name, config in models.CONFIGS.items()}
    settings = dict(BATCH=(2, 8), LONG_CONTEXT=16, LENGTHS=range(4, 12), ROUNDS=2, DEVICE="cpu")
    for name, value in dict(
        settings, CONFIGS=configs, NEW_TOKENS=dict(eager=2, compiled=3)
    ).items():
        monkeypatch.setattr(models, name, value)

    # Dynamo traces as usual, but no code is generated.
    def trace(*function, real=torch.compile, mode=None, backend=None, **options):
        return real(*function, backend="eager", **options)

    monkeypatch.setattr(torch, "compile", trace)


def test_single_rows_of_whole_models(tmp_path):
    path = tmp_path / "models.json"
    patterns = "training/*30B*/compiled/*", "*/*0.6B/*/short", "lora/Llama*/compiled", "*/long"
    models.main([*patterns, "generate/*30B*", "--json", str(path)])
    suites = json.loads(path.read_text())["suites"]
    settings = {
        name: [row["labels"]["setting"] for row in rows if row["labels"]["MLP"] == "patched"]
        for name, rows in suites.items()
    }
    # Whether a checkpointed layer can be traced depends on the packages beside transformers.
    labels = {
        name: [x.replace(", with graph breaks", "") for x in each]
        for name, each in settings.items()
    }
    assert labels == {
        "training": [
            "compiled, checkpointed",
            "compiled, checkpointed, without LM head and optimizer",
            "eager",
        ],
        "lora": ["compiled", "eager"],
        "generate": ["eager", "compiled, not all in CUDA graphs"],
    }
    for name, rows in suites.items():
        table = update_docs.SUMMARIES[name](rows)
        assert all(f"| {setting} |" in table for setting in settings[name])


@pytest.mark.parametrize("breaks", [False, True])
def test_a_row_says_if_its_layers_did_not_compile_whole(monkeypatch, breaks):
    def contender(model):
        if breaks:
            mlp = models.layers(model)[0].mlp
            mlp.forward = torch.compiler.disable(mlp.forward)

    monkeypatch.setitem(models.CONTENDERS, "patched", contender)
    rows = models.measure(models.Case("training", "Qwen3-0.6B", "compiled"), ["patched"])
    assert {row["labels"]["setting"] for row in rows} == {
        "compiled" + ", with graph breaks" * breaks
    }


def test_a_suite_of_whole_models_has_every_contender(monkeypatch):
    first = models.cases()[:1]
    monkeypatch.setattr(models, "cases", lambda: first)
    assert [row["labels"]["MLP"] for row in models.training()] == ["stock", "patched", "save=input"]


def test_an_unknown_row_is_refused(capsys):
    with pytest.raises(SystemExit):
        models.main(["training/Mistral/eager"])
    assert "no row is named training/Mistral/eager" in capsys.readouterr().err


def test_a_stored_suite_is_printed_with_its_machine():
    run = report.stored_runs()["cpu-layers"]
    printed = run_python("-m", "bench", "--stored", "cpu-lora")
    assert run["machine"]["CPU"] in printed
    assert printed.count("x1024x") == len(run["suites"]["cpu-lora"])
    assert "cpu-decode" not in printed


def test_the_host_suite(monkeypatch):
    monkeypatch.setattr(models, "compile_layers", lambda _: None)
    for name, value in dict(LAYERS=1, ROUNDS=2, REPEATS=40).items():
        monkeypatch.setattr(host, name, value)
    rows = list(host.all_rows())
    assert [set(row["times"]) for row in rows] == [{"gatefuse", "stock"}] * 9


def test_the_decoding_suites(monkeypatch):
    experts = {name: ((4, 2, 128, 128), formats) for name, (_, formats) in decode.EXPERTS.items()}
    settings = dict(DENSE=[(128, 256)], CPU_SIZES=(256, 256), TOKENS=(1, 40), UNCACHED_BYTES=1e5)
    for name, value in dict(settings, EXPERTS=experts, CALLS=3, DEVICE="cpu").items():
        monkeypatch.setattr(decode, name, value)
    monkeypatch.setattr(decode, "in_graph", lambda calls: on_host(lambda: [f() for f in calls], 1))
    monkeypatch.setattr(decode.cpu, "prepare", lambda: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    rows = [*decode.dense(), *decode.experts(), *decode.on_cpu()]
    assert [report.READ in row["times"] for row in rows] == [True] * (3 + 12 + 20)


def test_the_lora_suite(monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(adapters, "CPU_SHAPE", (8, 64, 128))
    monkeypatch.setattr(adapters, "compiled", lambda module: module)
    monkeypatch.setattr(adapters.cpu, "prepare", lambda: None)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    settings = [row["labels"]["setting"] for row in adapters.on_cpu()]
    assert settings == ["LoRA", "dropout 0.05", "QLoRA"]
