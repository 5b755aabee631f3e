"""Transformer Engine's TransformerLayer."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatefuse.compat._engine import checks
from gatefuse.compat._engine.attention import Attention, AttentionOptions
from gatefuse.compat._engine.masks import CROSS, SELF, Bias, Mask
from gatefuse.compat._engine.mlp import LayerNormMLP
from gatefuse.compat._engine.parts import NORMS, Initializer, Norm, NormOptions, Storage, Tracker

T = TypeVar("T")


def _either(given: T | None, default: T) -> T:
    return default if given is None else given


def _refuse_softcap(softcap: float | None) -> None:
    checks.refuse("scaled_dot_product_attention cannot cap its scores", softcap=softcap or None)


def _bias(kind: str, given: Tensor | None, slopes: Tensor | None) -> Bias:
    kinds = "no_bias", "pre_scale_bias", "post_scale_bias", "alibi"
    checks.one_of(kinds, core_attention_bias_type=kind)
    checks.refuse(
        f"core_attention_bias_type is {kind!r}, which takes none",
        core_attention_bias=None if kind.endswith("scale_bias") else given,
        alibi_slopes=None if kind == "alibi" else slopes,
    )
    return Bias(kind, given, slopes)


class TransformerLayer(nn.Module):
    """Transformer Engine's layer, with its arguments, parameters and `state_dict`.

    The hints of `LayerNormMLP` change no result here either, nor do `layer_number`,
    `max_seqlen_q`, `max_seqlen_kv` and `fast_zero_fill`.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Initializer | None = None,
        output_layer_init_method: Initializer | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Tracker = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: torch.device | str = "cuda",
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        checks.one_device(tp_group, tp_size)
        checks.plain_gradients(fuse_wgrad_accumulation=fuse_wgrad_accumulation)
        _refuse_softcap(softcap)
        checks.one_of(("encoder", "decoder"), layer_type=layer_type)
        checks.one_of(("sbhd", "bshd"), attn_input_format=attn_input_format)
        checks.one_of(NORMS, normalization=normalization)
        checks.one_of((None, "L2Normalization", *NORMS), qk_norm_type=qk_norm_type)
        checks.one_of(("vanilla", "off-by-one", "learnable"), softmax_type=softmax_type)
        checks.probabilities(
            hidden_dropout=hidden_dropout,
            attention_dropout=attention_dropout,
            drop_path_rate=drop_path_rate,
        )
        if parallel_attention_mlp:
            checks.refuse(
                "that does not go with parallel_attention_mlp",
                layer_type=None if layer_type == "encoder" else layer_type,
                apply_residual_connection_post_layernorm=apply_residual_connection_post_layernorm,
                output_layernorm=output_layernorm,
            )
        heads, groups = num_attention_heads, _either(num_gqa_groups, num_attention_heads)
        if not 0 < groups <= heads or heads % groups != 0:
            raise ValueError(
                f"num_gqa_groups is {groups} and num_attention_heads is {heads}; they must be "
                "positive, and the first must divide the second."
            )

        self.hidden_size, self.layer_type, self.layer_number = hidden_size, layer_type, layer_number
        self.name, self.attn_input_format = name, attn_input_format
        self.self_attn_mask_type, self.window_size = self_attn_mask_type, window_size
        self.bottom_right_diagonal = bottom_right_diagonal
        self.enc_dec_attn_mask_type = enc_dec_attn_mask_type
        self.enc_dec_window_size = enc_dec_window_size
        self.enc_dec_bottom_right_diagonal = enc_dec_bottom_right_diagonal
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.apply_residual_connection_post_layernorm = apply_residual_connection_post_layernorm
        self.output_layernorm = output_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp

        options = AttentionOptions(
            heads=heads,
            groups=groups,
            head_size=kv_channels or hidden_size // heads,
            fused=fuse_qkv_params,
            interleaved=fuse_qkv_params and qkv_weight_interleaved,
            batch_first=attn_input_format == "bshd",
            dropout=attention_dropout,
            softmax_type=softmax_type,
            rotary_pairs=rotary_pos_interleaved,
            qk_norm=None if qk_norm_type is None else NormOptions(qk_norm_type, qk_norm_eps),
            qk_norm_before_rope=qk_norm_before_rope,
            tracker=get_rng_state_tracker,
        )
        norm = NormOptions(normalization, layernorm_epsilon, zero_centered_gamma)
        storage = Storage(device, params_dtype)
        weights = (init_method, output_layer_init_method), bias, storage
        first_norm = None if output_layernorm else norm
        self.self_attention = Attention(hidden_size, options, first_norm, *weights)
        if layer_type == "decoder":
            self.inter_attention = Attention(hidden_size, options, norm, *weights, cross=True)
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            eps=layernorm_epsilon,
            get_rng_state_tracker=get_rng_state_tracker,
            init_method=init_method,
            bias=bias,
            normalization=normalization,
            activation=activation,
            activation_params=activation_params,
            output_layer_init_method=output_layer_init_method,
            params_dtype=params_dtype,
            return_layernorm_output=apply_residual_connection_post_layernorm,
            zero_centered_gamma=zero_centered_gamma,
            device=device,
        )
        if output_layernorm:
            self.layernorm = Norm(hidden_size, norm, storage)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        checks.one_device(tp_group)

    def _check_shape(self, name: str, x: Tensor | None) -> None:
        if x is None or x.ndim != 3 or x.shape[-1] != self.hidden_size:
            axes = "batch, positions" if self.attn_input_format == "bshd" else "positions, batch"
            found = "is None" if x is None else f"has shape {list(x.shape)}"
            raise ValueError(f"{name} {found}; it must be [{axes}, {self.hidden_size}].")

    def _add(self, residual: Tensor, y: Tensor, drop_path: bool = True) -> Tensor:
        y = F.dropout(y, self.hidden_dropout, self.training)
        if drop_path and self.training and self.drop_path_rate > 0:
            # Transformer Engine drops along the first axis, in either format.
            y = y * F.dropout(y.new_ones(len(y), 1, 1), self.drop_path_rate)
        return residual + y

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Tensor | tuple[Tensor, Tensor] | None = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        thd_attention_policies: Any = None,
        thd_attention_policy_dispatch: str = "auto",
        softcap: float | None = None,
    ) -> Tensor:
        _refuse_softcap(softcap)
        checks.refuse("gatefuse's layer keeps no keys or values", inference_params=inference_params)
        checks.refuse(
            "gatefuse's layer takes no packed sequences ('thd')",
            cu_seqlens_q_padded=cu_seqlens_q_padded,
            cu_seqlens_kv_padded=cu_seqlens_kv_padded,
            pad_between_seqs=pad_between_seqs,
            thd_attention_policies=thd_attention_policies,
        )
        checks.one_of(["auto"], thd_attention_policy_dispatch=thd_attention_policy_dispatch)
        self._check_shape("hidden_states", hidden_states)
        own = Mask(
            _either(self_attn_mask_type, self.self_attn_mask_type),
            attention_mask,
            _either(window_size, self.window_size),
            _either(bottom_right_diagonal, self.bottom_right_diagonal),
            (cu_seqlens_q, cu_seqlens_q),
            SELF,
        )
        cross = Mask(
            _either(enc_dec_attn_mask_type, self.enc_dec_attn_mask_type),
            enc_dec_attn_mask,
            _either(enc_dec_window_size, self.enc_dec_window_size),
            _either(enc_dec_bottom_right_diagonal, self.enc_dec_bottom_right_diagonal),
            (cu_seqlens_q, cu_seqlens_kv),
            CROSS,
        )
        if is_decoder := self.layer_type == "decoder":
            self._check_shape("encoder_output", encoder_output)
        else:
            checks.refuse(
                "layer_type is 'encoder', which has no cross-attention",
                encoder_output=encoder_output,
                enc_dec_attn_mask=enc_dec_attn_mask,
            )
        if not (is_decoder and "padding" in cross.kind):
            if "padding" not in own.kind:
                checks.refuse("no mask type has padding", cu_seqlens_q=cu_seqlens_q)
            if not checks.is_same(cu_seqlens_kv, cu_seqlens_q):
                reason = "only cross-attention with padding reads one that is not cu_seqlens_q"
                checks.refuse(reason, cu_seqlens_kv=cu_seqlens_kv)
        bias = _bias(core_attention_bias_type, core_attention_bias, alibi_slopes)
        return self._run(
            hidden_states,
            encoder_output,
            own,
            cross,
            bias,
            rotary_pos_emb,
            checkpoint_core_attention,
        )

    def _run(
        self, x: Tensor, memory: Tensor | None, own: Mask, cross: Mask, *shared: Any
    ) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        after_norm = self.apply_residual_connection_post_layernorm
        y, normalized = self.self_attention(x, None, own, *shared)
        if self.parallel_attention_mlp:
            return self._add(x, y + self.layernorm_mlp(x))
        x = self._add(normalized if after_norm else x, y)
        if memory is not None:
            y, normalized = self.inter_attention(x, memory, cross, *shared)
            x = self._add(normalized if after_norm else x, y, drop_path=False)
        y, residual = self.layernorm_mlp(x) if after_norm else (self.layernorm_mlp(x), x)
        x = self._add(residual, y)
        return self.layernorm(x) if self.output_layernorm else x
