"""Whether a model's MLP is gated. Few configs say, and the activation's name does not tell."""

import importlib
import warnings
from collections.abc import Mapping
from typing import Any

_FLAGS = "is_gated_act", "use_gated_mlp", "use_swiglu_ffn"


def meta_model(config: Mapping[str, Any]) -> Any:
    """The model that transformers builds. On the meta device it takes no memory."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            settings = transformers.AutoConfig.for_model(**config)
            return transformers.AutoModel.from_config(settings, trust_remote_code=False)
    finally:
        transformers.logging.set_verbosity(verbosity)


def _matrices(config: Mapping[str, Any]) -> list[tuple[int, int]]:
    """The last two sizes of each weight."""
    parameters = meta_model(config).named_parameters()
    weights = (x for name, x in parameters if x.ndim > 1 and "bias" not in name)
    return [(x.shape[-2], x.shape[-1]) for x in weights]


def _ask_transformers(config: Mapping[str, Any], width_key: str) -> bool | None:
    """Builds the model at two widths. Ungated, what writes the hidden values grows as much as what
    reads them; gated, it grows twice as much."""
    try:
        narrow, wide = (_matrices({**config, width_key: config[width_key] * n}) for n in (1, 2))
        growth = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(narrow, wide, strict=True)]
    except Exception:  # it is not installed, does not know the model, or refuses the config
        return None
    rows, columns = (sum(each[axis] for each in growth) for axis in (0, 1))
    if rows == 0 or columns == 0:
        return None
    # The totals are equal too where a model holds some gated weights transposed, and others not.
    return rows != columns or len({size for each in growth for size in each} - {0}) > 1


def is_gated(config: Mapping[str, Any], width_key: str | None) -> bool | None:
    """None if it cannot be told."""
    for key in _FLAGS:
        if isinstance(flag := config.get(key), bool):
            return flag
    if width_key is None or "model_type" not in config:
        return None
    return _ask_transformers(config, width_key)
