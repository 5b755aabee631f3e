"""Finds a config's feed-forward layer in the model that transformers builds, and says what it is.

Configs name their activation and sizes in many ways, and few say whether the MLP is gated.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

import gatefuse.torch as gf
from gatefuse._activation import DEFINITIONS, Activation
from gatefuse._cli.terminal import Refusal, Skipped, require
from gatefuse._spec import SPLIT, UNGATED
from gatefuse.torch._patch.experts import Experts
from gatefuse.torch._patch.probe.twin import summary

_MOST_LAYERS = 1000  # each takes some milliseconds to build


class Found(NamedTuple):
    """The block is an MLP, or experts with their router. Its weights are on the meta device."""

    name: str
    block: nn.Module
    act: Activation
    gated: bool
    width: int | None  # both None where patch takes the activation alone
    depth: int | None


def patch(module: nn.Module, gated: bool) -> dict[str, str]:
    with warnings.catch_warnings(action="ignore"):
        report = gf.patch(module, ungated=not gated)
    if not report.patched:
        raise Skipped(f"patch takes nothing ({str(report).splitlines()[0]})")
    return report.patched


def _build(config: Mapping[str, Any]) -> Any:
    try:
        transformers = require("transformers", "it")
    except Refusal as reason:
        raise Skipped(str(reason)) from reason
    if "model_type" not in config:
        raise Skipped("the config has no model_type")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        if config.get("num_hidden_layers", 0) > _MOST_LAYERS:
            raise ValueError(f"it has more than {_MOST_LAYERS} layers")
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            settings = transformers.AutoConfig.for_model(**config)
            return transformers.AutoModel.from_config(settings, trust_remote_code=False).eval()
    except Exception as error:  # its errors have no common base
        raise Skipped(f"transformers cannot build this model ({summary(error):.200})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _describe(model: nn.Module, name: str) -> Found:
    module: Any = model.get_submodule(name)
    route, width, depth = module._gatefuse_plan.programs()[0], None, None
    if isinstance(route, Experts):
        spec, down = route.recipe.spec, module.get_parameter(".".join(route.paths[2] or ()))
        depth, width = down.shape[1:][:: -1 if route.recipe.transposed else 1]
    else:
        spec = route.dense.spec
        if route.fused:
            projection = module.get_submodule(".".join(route.fused[0]))
            depth, outputs, *_ = module._gatefuse_planner.matrix_of(projection)
            width = outputs if spec.layout in (SPLIT, UNGATED) else outputs // 2
    names = (parameter.name for parameter in DEFINITIONS[spec.act].parameters)
    act = Activation(spec.act, **dict(zip(names, spec.params, strict=True)))
    parts = name.split(".")
    name = ".".join(parts[: parts.index("experts")]) if "experts" in parts else name
    return Found(name, model.get_submodule(name), act, spec.layout != UNGATED, width, depth)


def find(config: Mapping[str, Any]) -> Found:
    """The first experts, or else the first gated MLP, or else any. Raises Skipped for none."""
    model = _build(config)
    layers = {name: _describe(model, name) for name in patch(model, gated=False)}
    gf.unpatch(model)
    return layers[max(layers, key=lambda name: ("experts" in name.split("."), layers[name].gated))]
