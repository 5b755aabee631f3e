"""What `gatefuse bench` is asked to time: from its flags, and from a model's config."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gatefuse._activation import DEFINITIONS, Activation
from gatefuse._cli.terminal import Refusal, Skipped, require

# The names of transformers that are not aliases of ours.
_ACTIVATIONS = {"gelu": "gelu_erf", "gelu_python": "gelu_erf"} | dict.fromkeys(
    ("gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_tanh"
)
_WIDTHS = "moe_intermediate_size", "intermediate_size", "d_ff", "encoder_ffn_dim"
_GATED_FLAGS = "is_gated_act", "use_gated_mlp", "use_swiglu_ffn"


class Workload(NamedTuple):
    act: Activation
    width: int
    depth: int | None
    gated: bool
    config: Path | None = None  # the file that they came from
    layer: Any = None  # that config's meta_model.Found, or else why there is none


def _parse_act(text: str) -> Activation:
    name, _, rest = text.partition(":")
    try:
        pairs = [each.split("=") for each in rest.split(",") if each]
        params = {key.strip(): float(value) for key, value in pairs}
    except ValueError as error:
        raise Refusal(
            f"--act is {text!r}; write its parameters as in fatrelu:threshold=0.1"
        ) from error
    try:
        return Activation(name, **params)
    except (ValueError, TypeError) as error:
        advice = str(error).partition(" Pass act=")
        raise Refusal(advice[0] + f" Write {name}:NAME=VALUE." * bool(advice[1])) from error


def _find_config(source: str) -> Path:
    path = Path(os.path.expanduser(source))  # which leaves the name of an unknown user as it is
    if path.exists() or path.suffix == ".json" or source.count("/") > 1:
        return path / "config.json" if path.is_dir() else path
    hub = require("huggingface_hub", f"{source} is no file, and a name on the hub")
    try:
        return Path(hub.hf_hub_download(source, "config.json"))
    except Exception as error:  # its errors have no common base
        raise Refusal(
            f"{source} is no file, and did not come from the hub ({type(error).__name__})."
        ) from error


def _untag(value: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return float(str(value["__float__"])) if list(value) == ["__float__"] else value


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes(), object_hook=_untag)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or f"it is not JSON: {error}"
        raise Refusal(f"cannot read {path}: {reason}.") from error
    if not isinstance(config, dict):
        raise Refusal(f"{path} holds a {type(config).__name__}, which is no model's config.")
    nested = config.get("text_config")
    return config | nested if isinstance(nested, dict) else config


def _size(config: Mapping[str, Any], flag: str, *keys: str) -> int:
    for key in keys:
        if (value := config.get(key)) is not None:
            if type(value) is not int or value < 1:
                raise Refusal(f"the config's {key} is {value!r}, not one size. Pass {flag}.")
            return value
    raise Refusal(f"the config has none of {', '.join(keys)}. Pass {flag}.")


def _activation_of(config: Mapping[str, Any]) -> Activation:
    # Their hidden_act says something else, and older configs of gpt-oss have no alpha.
    if config.get("swiglu_alpha") is not None or config.get("model_type") == "gpt_oss":
        limit, alpha = config.get("swiglu_limit", 7), config.get("swiglu_alpha", 1.702)
        return _parse_act(f"clamped_silu:limit={limit},alpha={alpha},offset=1")
    for key in ("hidden_activation", "hidden_act", "mlp_hidden_act", "dense_act_fn"):
        if isinstance(name := config.get(key), str):
            try:
                act = Activation(_ACTIVATIONS.get(name, name))
            except ValueError as error:
                raise Refusal(f"the config's {key} is {name!r}. Pass --act.") from error
            if act.name == "silu" and config.get("swiglu_limit"):
                return _parse_act(f"clamped_silu:limit={config['swiglu_limit']}")
            return act
    if "model_type" not in config:
        raise Refusal("this file has no model_type and no activation, so it is no model's config.")
    raise Refusal("the config names no activation. Pass --act.")


def _is_gated(act: Activation, flag: bool | None, config: Mapping[str, Any] | None) -> bool:
    if DEFINITIONS[act.name].up_formula:
        if flag is False:
            raise Refusal(f"{act.name} has no ungated form. Leave out --no-gated.")
        return True
    if flag is None and config is not None:
        flag = next((config[key] for key in _GATED_FLAGS if type(config.get(key)) is bool), None)
        if flag is None:
            print(
                "Neither the config nor transformers tells whether this MLP is gated. It is timed "
                "as gated; --no-gated times the other form.",
                file=sys.stderr,
            )
    return flag is not False


def _layer_of(config: Mapping[str, Any]) -> Any:
    require("gatefuse.torch", "this command")
    from gatefuse._cli import meta_model

    try:
        return meta_model.find(config)
    except Skipped as reason:
        return str(reason)


def read(arguments: Namespace) -> Workload:
    """Flags come first, then the layer that transformers builds, and then the config's own keys.

    For a mixture of experts, this is one expert.
    """
    act = None if arguments.act is None else _parse_act(arguments.act)
    width, depth, gated = arguments.width, arguments.depth, arguments.gated
    path = config = layer = None
    if arguments.config is not None:
        path = _find_config(arguments.config)
        config = read_config(path)
        if not isinstance(layer := _layer_of(config), str):
            act, width, depth = act or layer.act, width or layer.width, depth or layer.depth
            # An activation that transforms up has no ungated form.
            gated = (
                layer.gated or bool(DEFINITIONS[act.name].up_formula) if gated is None else gated
            )
        act = act or _activation_of(config)
        width = width or _size(config, "--width", *_WIDTHS)
        depth = depth or _size(config, "--depth", "hidden_size", "d_model")
    elif width is None:
        raise Refusal("give a shape with --width, or a model with --config.")
    act = act or Activation("silu")
    return Workload(act, width, depth, _is_gated(act, gated, config), path, layer)
