"""Turns Transformer Engine's masks, windows and biases into one term for attention's scores.

As there, True hides a position.
"""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatefuse.compat._engine import checks

_TOP_LEFT = "causal", "padding_causal"
_BOTTOM_RIGHT = "causal_bottom_right", "padding_causal_bottom_right"
_KINDS = "no_mask", "padding", "arbitrary", *_TOP_LEFT, *_BOTTOM_RIGHT

# The caller's names for the first three fields of a Mask, and the keys' cu_seqlens.
SELF = "self_attn_mask_type", "attention_mask", "window_size", "cu_seqlens_q"
CROSS = "enc_dec_attn_mask_type", "enc_dec_attn_mask", "enc_dec_window_size", "cu_seqlens_kv"


class Mask(NamedTuple):
    kind: str
    given: Any
    window: tuple[int, int] | None
    bottom_right: bool | None
    cu_seqlens: tuple[Tensor | None, Tensor | None]  # of the queries, and of the keys
    names: tuple[str, str, str, str]


class Bias(NamedTuple):
    kind: str
    given: Tensor | None
    alibi_slopes: Tensor | None


def _window(mask: Mask) -> tuple[int, int] | None:
    """How far before and after its diagonal a query sees."""
    if mask.window is None:
        return None
    left, right = mask.window
    causal = "causal" in mask.kind
    if (left, right) not in ((-1, -1), (-1, 0)) and (left < 0 or (right < 0 and not causal)):
        raise ValueError(
            f"{mask.names[2]} is {mask.window}; it must be (-1, -1), (-1, 0), or not negative."
        )
    if (left, right) == (-1, 0) and not causal:
        warnings.warn(
            f"{mask.names[2]} is (-1, 0), which means no window. Only {mask.names[0]} makes "
            "attention causal.",
            stacklevel=2,
        )
    if causal and right > 0:
        warnings.warn(
            f"{mask.names[2]} is {mask.window}, but a causal mask sees nothing to the right.",
            stacklevel=2,
        )
    return None if left < 0 else (left, 0 if causal else right)


def _boolean(name: str, given: Any, shape: tuple[int, ...]) -> Tensor:
    tensor = checks.broadcasts(name, given, shape)
    if tensor.dtype != torch.bool:
        raise TypeError(f"{name} has the dtype {tensor.dtype}; it must be bool, and True hides.")
    return tensor


def _padding(mask: Mask, side: int, batch: int, positions: Tensor) -> Tensor:
    """[batch, 1, 1, positions], for the queries (side 0) or the keys (side 1)."""
    given, starts, shape = mask.given, mask.cu_seqlens[side], (batch, 1, 1, len(positions))
    name, starts_name = mask.names[1], mask.names[3] if side else "cu_seqlens_q"
    if given is None and starts is None:
        raise ValueError(f"{mask.names[0]} is {mask.kind!r}, which needs {name} or {starts_name}.")
    padding = positions.new_zeros(shape, dtype=torch.bool)
    if given is not None:
        if mask.names == CROSS:
            if not isinstance(given, (tuple, list)) or len(given) != 2:
                raise TypeError(f"{name} must be a pair of masks, for the queries and the keys.")
            given = given[side]
        padding = padding | _boolean(name, given, shape)
    if starts is not None:
        if starts.shape != (batch + 1,):
            raise ValueError(
                f"{starts_name} has shape {list(starts.shape)}; it must be [{batch + 1}]."
            )
        padding = padding | (positions >= starts.to(positions.device).diff().view(-1, 1, 1, 1))
    return padding


def _alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """A geometric series for a power of two of heads. Further heads fall between its terms."""
    base = 2 ** int(math.log2(heads))
    steps = [h + 1 if h < base else h - base + 0.5 for h in range(heads)]
    return torch.tensor([2 ** (-8 * step / base) for step in steps], device=device)


def _bias(bias: Bias, shape: tuple[int, ...], distance: Tensor, head_size: int) -> Tensor:
    if bias.kind == "no_bias":
        return distance.new_zeros(())
    if bias.kind == "alibi":
        slopes = bias.alibi_slopes
        if slopes is None:
            slopes = _alibi_slopes(shape[1], distance.device)
        slopes = checks.broadcasts("alibi_slopes", slopes, shape[:2])
        return -slopes.detach()[..., None, None] * distance.abs()
    given = checks.broadcasts("core_attention_bias", bias.given, shape)
    return given * head_size**-0.5 if bias.kind == "pre_scale_bias" else given


def score_term(
    mask: Mask, bias: Bias, query: Tensor, keys: int, needed: bool
) -> tuple[Tensor | None, bool]:
    """Returns SDPA's attn_mask and is_causal, for a query of [batch, heads, queries, head size].

    Unless the first is `needed`, it is left out where possible, as the fastest kernels take none.
    """
    batch, heads, queries, head_size = query.shape
    shape, causal = (batch, heads, queries, keys), "causal" in mask.kind
    checks.one_of(_KINDS, **{mask.names[0]: mask.kind})
    window, takes_mask = _window(mask), "padding" in mask.kind or mask.kind == "arbitrary"
    if not takes_mask:
        reason = (
            f"{mask.names[0]} is {mask.kind!r}. Only 'arbitrary' and the padding types take one"
        )
        checks.refuse(reason, **{mask.names[1]: mask.given})
        plain = window is None and bias.kind == "no_bias" and not needed
        if plain and (mask.kind not in _BOTTOM_RIGHT or queries == keys):
            return None, causal

    rows, columns = (torch.arange(count, device=query.device) for count in (queries, keys))
    hidden = rows.new_zeros((1, 1, queries, keys), dtype=torch.bool)
    extra_keys: Tensor | int = keys - queries
    if mask.kind == "arbitrary":
        hidden = hidden | _boolean(mask.names[1], mask.given, shape)
    elif takes_mask:
        no_query, no_key = _padding(mask, 0, batch, rows), _padding(mask, 1, batch, columns)
        hidden = no_query.mT | no_key
        extra_keys = (~no_key).sum(-1, keepdim=True) - (~no_query).sum(-1, keepdim=True)

    distance = columns - rows[:, None]  # of a key, from its query's place on the diagonal
    if mask.kind in _BOTTOM_RIGHT or (not causal and mask.bottom_right in (None, True)):
        distance = distance - extra_keys
    if window is not None:
        hidden = hidden | (distance < -window[0]) | (distance > window[1])
    elif causal:
        hidden = hidden | (distance > 0)
    term = _bias(bias, shape, distance, head_size).to(query.dtype)
    return torch.where(hidden, -math.inf, term), False
