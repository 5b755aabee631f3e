"""Whole transformers models with random weights: stock, patched, and with a peer's MLP.

The contenders of a row share one set of weights and every setting, and differ only in their MLPs.
`python -m bench.models` measures single rows, and `--list` shows their names.
"""

import argparse
import copy
import fnmatch
import functools
import gc
import itertools
import json
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gatefuse.torch as gf
from bench import experts, peers, report
from bench.report import Row, row
from gatefuse._cli.timing import interleave, on_host


def _config(family: str, *sizes: int, **others: Any) -> dict[str, Any]:
    names = (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
    )
    return dict(zip(names, sizes, strict=True), model_type=family, **others)


CONFIGS = {
    "Llama-3.2-1B": _config("llama", 128256, 2048, 8192, 16, 32, 8, 64, tie_word_embeddings=True),
    "Qwen3-0.6B": _config("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, tie_word_embeddings=True),
    "Qwen3-30B-A3B, 8 layers": _config(
        "qwen3_moe",
        *(151936, 2048, 6144, 8, 32, 4, 128),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
}
BATCH = 4, 2048
LONG_CONTEXT = 16384
LENGTHS = range(64, 1024)
NEW_TOKENS = {"eager": 8, "compiled": 64}  # the prompt is never compiled, and should weigh little
ROUNDS = 15
DEVICE = "cuda"

Models = dict[str, Any]


class Case(NamedTuple):
    """One row. Its `variant` is "checkpointed", "short" batches, a "long" context, or empty."""

    suite: str
    model: str
    mode: str
    variant: str = ""

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.suite, self.model.partition(",")[0], *self[2:])))


def cases() -> list[Case]:
    dense = [name for name, config in CONFIGS.items() if "moe" not in config["model_type"]]
    modes, variants = ("eager", "compiled"), ("", "checkpointed")
    return [
        *itertools.starmap(Case, itertools.product(["training"], CONFIGS, modes, variants)),
        *(Case("training", name, "eager", "short") for name in CONFIGS),
        *itertools.starmap(Case, itertools.product(["lora"], dense, modes, variants)),
        Case("lora", dense[0], "eager", "long"),
        *itertools.starmap(Case, itertools.product(["generate"], CONFIGS, modes)),
    ]


def build(name: str, **changes: Any) -> Any:
    import transformers

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**CONFIGS[name] | changes), dtype=torch.bfloat16
        )


def layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith("DecoderLayer")]


def _patch(model: Any, **options: Any) -> None:
    patched = gf.patch(model, **options).patched
    assert len(patched) == len(layers(model)), f"patch took only {list(patched)}"


def _use_liger(model: Any) -> None:
    """What Liger's own patch does to an MLP, with none of its other kernels."""
    from liger_kernel.transformers import LigerSwiGLUMLP

    for layer in layers(model):
        layer.mlp.forward = functools.partial(LigerSwiGLUMLP.forward, layer.mlp)


def _use_sonic(model: Any) -> None:
    @torch.compiler.disable  # which cannot trace it
    def forward(stack: Any, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return experts.sonic(x, stack.gate_up_proj, stack.down_proj, index, weights)

    for layer in layers(model):
        layer.mlp.experts.forward = functools.partial(forward, layer.mlp.experts)


CONTENDERS: dict[str, Callable[[Any], None]] = {
    "patched": _patch,
    "save=input": functools.partial(_patch, save="input"),
    "Liger": _use_liger,
    "SonicMoE": _use_sonic,
}
PEERS = {"Liger": "liger_kernel", "SonicMoE": "sonicmoe"}


def compile_layers(model: Any) -> None:
    for layer in layers(model):
        layer.compile()


def compile_shortfall() -> str:
    """For a row's label. Dynamo runs what it cannot trace as eager code, without a word."""
    return ", with graph breaks" if torch._dynamo.utils.counters["graph_break"] else ""


def twin(stock: Any) -> Any:
    """A copy that shares the weights."""
    return copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})


def _variants(stock: Any, case: Case, contenders: Sequence[str]) -> Models:
    models = {"stock": twin(stock)}  # a copy, like the others
    peer = "SonicMoE" if "moe" in stock.config.model_type else "Liger"
    for name in contenders:
        if name == "save=input" and (case.suite == "generate" or case.variant == "checkpointed"):
            continue  # nothing is kept there anyway
        if name not in PEERS or (name == peer and DEVICE == "cuda" and peers.optional(PEERS[name])):
            models[name] = twin(stock)
            CONTENDERS[name](models[name])
    return models


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def peak_megabytes(call: Callable[[], Any]) -> int | None:
    """Beyond what was allocated before."""
    if DEVICE != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return round((torch.cuda.max_memory_allocated() - before) / 1e6)


def _tokens(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape, device=DEVICE)


def _hidden_states(model: Any, ids: Tensor) -> Tensor:
    return model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state


def _warm_up(calls: dict[str, Callable[[], Any]], models: Models, ids: Tensor) -> None:
    """Also checks that all compute the same. A peer is left out of a setting that it cannot run."""
    results = {}
    for name, call in list(calls.items()):
        try:
            call()
        except Exception as error:
            if name not in PEERS:
                raise
            print(f"{name} is left out: {error!r:.300}", file=sys.stderr)
            del calls[name]
            continue
        results[name] = _hidden_states(models[name], ids).detach().float()
        distance = torch.dist(results[name], results["stock"]) / results["stock"].norm()
        assert distance < 0.1, f"{name} differs from the stock model by {distance:.1%}"


def _rows(
    calls: Mapping[str, Callable[[], Any]], share: int, notes: Mapping[str, Any], **labels: Any
) -> Iterator[Row]:
    """One for each contender, against the stock model. A call is `share` steps."""
    rounds = {name: on_host(call, 1, synchronize, warm_up=False) for name, call in calls.items()}
    # A full collection of the compiler's objects takes longer than a step, and hits any contender.
    gc.freeze()
    times = interleave(rounds, ROUNDS)
    gc.unfreeze()
    for time in times.values():
        time["us"] = round(time["us"] / share, 1)
    for name, time in times.items():
        both = {"gatefuse": time, "stock": times["stock"]}
        yield row(both, **labels, MLP=name, **notes.get(name, {}))


def _batches(model: Any, variant: str) -> tuple[list[Tensor], Any]:
    """With their label."""
    if variant == "short":
        lengths = sorted(random.Random(0).sample(LENGTHS, 6), reverse=True)
        return [_tokens(model, 1, each) for each in lengths], f"1x{lengths[-1]} to {lengths[0]}"
    shape = (1, LONG_CONTEXT) if variant == "long" else BATCH
    return [_tokens(model, *shape)], shape


def _prepare_training(model: Any, case: Case) -> None:
    model = model.get_base_model() if case.suite == "lora" else model
    model.train()
    if case.variant == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case.mode == "compiled":
        compile_layers(model)
        model.loss_function = torch.compile(model.loss_function)


def _train(models: Models, case: Case) -> Iterator[Row]:
    """Forward, backward and AdamW. With a rate of zero, all contenders see the same weights."""
    stock = models["stock"]
    batches, tokens = _batches(stock, case.variant)
    trained = [weight for weight in stock.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)
    for model in models.values():
        _prepare_training(model, case)

    def steps(model: nn.Module) -> None:
        for ids in batches:
            model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def without_the_head(model: nn.Module, keep_gradients: bool = False) -> None:
        _hidden_states(model, batches[0]).mean().backward()
        if not keep_gradients:
            optimizer.zero_grad()

    calls = {name: functools.partial(steps, model) for name, model in models.items()}
    _warm_up(calls, models, batches[0])
    bodies = {name: functools.partial(without_the_head, models[name]) for name in calls}
    memory = {}
    for name, body in bodies.items():
        step = peak_megabytes(calls[name])
        body(keep_gradients=True)  # so that they are there already, and do not count
        memory[name] = {"step MB": step, "activations MB": peak_megabytes(body)}
    setting = case.mode + ", checkpointed" * (case.variant == "checkpointed") + compile_shortfall()
    yield from _rows(calls, len(batches), memory, model=case.model, tokens=tokens, setting=setting)
    # With few of a model's layers, the LM head has far more of the time than in the whole model.
    if "layers" in case.model and len(batches) == 1:
        setting += ", without LM head and optimizer"
        yield from _rows(bodies, 1, {}, model=case.model, tokens=tokens, setting=setting)


def _generate(models: Models, case: Case) -> Iterator[Row]:
    """The time for each new token. Compiled, `generate` has a static cache and CUDA graphs."""
    import transformers

    prompt, count = _tokens(models["stock"], 1, 16), NEW_TOKENS[case.mode]
    options = dict(do_sample=False, min_new_tokens=count, max_new_tokens=count, pad_token_id=0)
    if case.mode == "compiled":
        config = transformers.CompileConfig(mode="reduce-overhead")
        config._compile_all_devices = True  # or it would compile only on a GPU
        options |= dict(cache_implementation="static", compile_config=config)
    calls = {
        name: functools.partial(model.eval().generate, prompt, **options)
        for name, model in models.items()
    }
    counters = torch._dynamo.utils.counters
    with torch.no_grad():
        _warm_up(calls, models, prompt)
    setting = case.mode
    if case.mode == "compiled":
        assert counters["stats"]["unique_graphs"] >= len(calls), "generate did not compile"
        skipped = DEVICE != "cuda" or counters["inductor"]["cudagraph_skips"]
        setting += ", not all in CUDA graphs" if skipped else ", CUDA graphs"
    yield from _rows(calls, count, {}, model=case.model, setting=setting)


def measure(case: Case, contenders: Sequence[str], layer_count: int | None = None) -> list[Row]:
    model = build(case.model, **({"num_hidden_layers": layer_count} if layer_count else {}))
    if layer_count:
        case = case._replace(model=f"{case.model.partition(',')[0]}, {layer_count} layers")
    # For decoding, transformers chooses its faster batched_mm by itself.
    if case.suite == "training" and "moe" in model.config.model_type:
        model.set_experts_implementation("grouped_mm")
    if case.suite == "lora":
        import peft

        adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    run = _generate if case.suite == "generate" else _train
    # Past this limit the compiler would fall back on eager code without a word.
    with torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True):
        rows = list(run(_variants(model, case, contenders), case))
    del model
    _free_memory()
    return rows


def _free_memory() -> None:
    """Compiled code and cycles of references would keep a model's weights."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def _suite(name: str) -> Iterator[Row]:
    for case in cases():
        if case.suite == name:
            yield from measure(case, list(CONTENDERS))


training = functools.partial(_suite, "training")
lora = functools.partial(_suite, "lora")
decoding = functools.partial(_suite, "generate")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.models", description=__doc__)
    parser.add_argument("rows", nargs="*", default=["*"], help="such as 'training/*/compiled'")
    parser.add_argument("--list", action="store_true", help="only print the names of those rows")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=["patched"], help="beside stock"
    )
    parser.add_argument("--layers", type=int, help="in place of each model's own number")
    parser.add_argument("--json", type=Path, default=Path("build/models.json"), help="the results")
    arguments = parser.parse_args(argv)
    named = {case.name: case for case in cases()}
    chosen: dict[str, Case] = {}
    for pattern in arguments.rows:
        if not (names := fnmatch.filter(named, pattern)):
            parser.error(f"no row is named {pattern}. --list shows them all")
        chosen |= {name: named[name] for name in names}
    if arguments.list:
        print(*chosen, sep="\n")
        return
    if arguments.layers is not None and arguments.layers < 1:
        parser.error(f"--layers is {arguments.layers}; it must be positive")
    if DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("these rows need a GPU")

    results: dict[str, Any] = {"machine": report.machine(), "suites": {}}
    print(report.describe(results["machine"]))
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name, case in chosen.items():
        rows = measure(case, arguments.contenders, arguments.layers)
        print(f"\n## {name}\n\n{report.table(rows)}", flush=True)
        results["suites"].setdefault(case.suite, []).extend(rows)
        # After each row, so that a run that is cut short keeps what it has.
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
