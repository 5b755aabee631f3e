"""Transformer Engine's TransformerLayer, against the same layer in stock PyTorch."""

import contextlib
import pickle
import re
import types

import pytest
import torch
import torch.nn.functional as F
from stock_engine import FORMULAS, transformer_layer
from torch.utils._pytree import tree_map_only

from gatefuse.compat.transformer_engine import TransformerLayer

BATCH, QUERIES, KEYS, HIDDEN = 2, 5, 7, 24
SIZES = dict(hidden_size=HIDDEN, ffn_hidden_size=20, num_attention_heads=4)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def padding(size, *lengths):
    return torch.arange(size) >= torch.tensor(lengths).view(-1, 1, 1, 1)


def starts(*values):
    return torch.tensor(values, dtype=torch.int32)


def masked(kind, mask=None, **further):
    return dict(self_attn_mask_type=kind, attention_mask=mask, **further)


def crossed(kind, mask=None, **further):
    return dict(enc_dec_attn_mask_type=kind, enc_dec_attn_mask=mask, **further)


def biased(kind, **further):
    return dict(core_attention_bias_type=kind, **further)


DECODER = dict(layer_type="decoder")
GROUPED = dict(num_attention_heads=6, num_gqa_groups=2, kv_channels=8)
AFTER_NORM = dict(apply_residual_connection_post_layernorm=True)
PADDED, BOTH_PADDED = padding(QUERIES, 5, 3), (padding(QUERIES, 5, 3), padding(KEYS, 4, 6))
ROPE = dict(rotary_pos_emb=normal(9, 1, 1, 3).repeat(1, 1, 1, 2))
PARTIAL_ANGLES = normal(9, 1, 1, 2).repeat_interleave(2, -1)

# The arguments of the constructor, and those of forward.
CASES = {
    **{name: (dict(activation=name), {}) for name in FORMULAS},
    "clamp": (dict(activation="clamped_swiglu", activation_params=dict(limit=0.5)), {}),
    "llama": (
        GROUPED
        | dict(activation="swiglu", normalization="RMSNorm", bias=False, attn_input_format="bshd"),
        ROPE,
    ),
    "zero_centred": (dict(zero_centered_gamma=True, layernorm_epsilon=0.1), {}),
    "output_norm": (dict(output_layernorm=True, zero_centered_gamma=True), {}),
    "output_rms_norm": (
        DECODER | AFTER_NORM | dict(output_layernorm=True, normalization="RMSNorm"),
        {},
    ),
    "after_norm": (DECODER | AFTER_NORM, {}),
    "parallel": (dict(parallel_attention_mlp=True), {}),
    "one_device": (
        dict(set_parallel_mode=True, sequence_parallel=True, ub_tp_comm_overlap=True),
        {},
    ),
    "grouped": (DECODER | GROUPED | dict(attn_input_format="bshd"), {}),
    "interleaved": (DECODER | GROUPED | dict(fuse_qkv_params=True), {}),
    "stacked": (DECODER | GROUPED | dict(fuse_qkv_params=True, qkv_weight_interleaved=False), {}),
    "no_mask": (dict(self_attn_mask_type="no_mask"), {}),
    "padding": (GROUPED, masked("padding", PADDED)),
    "left_padding": ({}, masked("padding_causal", PADDED.flip(-1))),
    "empty_sample": ({}, masked("padding", padding(QUERIES, 0, 3))),
    "lengths": ({}, masked("padding_causal", cu_seqlens_q=starts(0, 2, 6), max_seqlen_q=5)),
    "arbitrary": ({}, masked("arbitrary", normal(BATCH, 4, QUERIES, QUERIES) > 0)),
    "arbitrary_2d": ({}, masked("arbitrary", normal(QUERIES, QUERIES) > 0)),
    "window": (dict(window_size=(2, 0)), {}),
    "no_window": (dict(window_size=(2, 0)), dict(window_size=(-1, 0))),
    "two_sided_window": ({}, masked("no_mask", window_size=(1, 2))),
    **{
        f"cross_{kind}": (DECODER, crossed(kind, BOTH_PADDED if "padding" in kind else None))
        for kind in (
            "causal",
            "causal_bottom_right",
            "padding",
            "padding_causal",
            "padding_causal_bottom_right",
        )
    },
    "cross_arbitrary": (DECODER, crossed("arbitrary", normal(BATCH, 1, QUERIES, KEYS) > 0)),
    "cross_lengths": (
        DECODER | dict(enc_dec_attn_mask_type="padding", enc_dec_window_size=(1, 1)),
        dict(cu_seqlens_q=starts(0, 2, 6), cu_seqlens_kv=starts(0, 7, 10)),
    ),
    "cross_window": (DECODER, dict(enc_dec_window_size=(1, 1))),
    "cross_top_window": (
        DECODER | dict(enc_dec_bottom_right_diagonal=False),
        dict(enc_dec_window_size=(1, 1)),
    ),
    **{
        kind: ({}, biased(kind, core_attention_bias=normal(1, 4, QUERIES, QUERIES)))
        for kind in ("pre_scale_bias", "post_scale_bias")
    },
    "alibi": (DECODER, biased("alibi")),
    "alibi_of_six": (DECODER | GROUPED, biased("alibi") | crossed("padding", BOTH_PADDED)),
    "alibi_slopes": ({}, biased("alibi", alibi_slopes=normal(BATCH, 4).abs())),
    "rope_pairs": (
        DECODER | dict(rotary_pos_interleaved=True),
        dict(rotary_pos_emb=(PARTIAL_ANGLES, 2 * PARTIAL_ANGLES)),
    ),
    "l2": (dict(qk_norm_type="L2Normalization", qk_norm_eps=0.5), ROPE),
    "qk_rms": (DECODER | dict(qk_norm_type="RMSNorm", zero_centered_gamma=True), ROPE),
    "qk_before": (dict(qk_norm_type="LayerNorm", qk_norm_before_rope=True), ROPE),
    "off_by_one": (DECODER | dict(softmax_type="off-by-one"), {}),
    "sinks": (GROUPED | dict(softmax_type="learnable"), masked("padding_causal", PADDED)),
    "recomputed": (DECODER | dict(softmax_type="learnable"), dict(checkpoint_core_attention=True)),
}


def build(device="cpu", **options):
    torch.manual_seed(0)
    without_dropout = dict(hidden_dropout=0, attention_dropout=0)
    return TransformerLayer(**SIZES | without_dropout | options, device=device)


def compare(case, device, wrap=lambda layer: layer, **reference):
    """y, and the gradients of all inputs and parameters."""
    options, call = case
    layer = build(device, **options)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.4)

    def hidden(positions):
        first = options.get("attn_input_format") == "bshd"
        return normal(*((BATCH, positions) if first else (positions, BATCH)), HIDDEN)

    if options.get("layer_type") == "decoder":
        call = call | dict(encoder_output=hidden(KEYS))
    x, call = tree_map_only(torch.Tensor, lambda t: t.clone().to(device), (hidden(QUERIES), call))
    leaves = {k: call[k] for k in ("encoder_output", "core_attention_bias") if k in call}
    leaves |= dict(layer.named_parameters(), x=x)
    inputs = [each.requires_grad_() for each in leaves.values()]
    weights = {name: weight.double() for name, weight in layer.named_parameters()}
    results, dy = [], torch.randn_like(x)
    for run in (
        lambda: wrap(layer)(x, **call),
        lambda: transformer_layer(x.double(), weights, SIZES | options | call, **reference),
    ):
        torch.manual_seed(1)
        y = run()
        results.append([y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))])
    got, wanted = (dict(zip(["y", *leaves], each, strict=True)) for each in results)
    for name, theirs in wanted.items():
        # A bias that all keys share moves no softmax, so its gradient is only what rounding
        # leaves of terms as large as its weight's.
        is_shared = name.endswith(("key_bias", "k_norm.bias"))
        like = wanted[name.replace("bias", "weight")] if is_shared else theirs
        bound = 1e-5 * like.abs().max().item()
        torch.testing.assert_close(
            got[name].double(), theirs.double(), rtol=0, atol=bound, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(torch_device, case):
    compare(CASES[case], torch_device)


@pytest.mark.parametrize("case", ["llama", "sinks", "alibi_of_six"])
def test_it_compiles_to_one_graph(case):
    torch.compiler.reset()
    compare(CASES[case], "cpu", lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))


@pytest.mark.parametrize("options", [DECODER, dict(parallel_attention_mlp=True)])
def test_the_dropouts_of_the_blocks(options):
    """From one seed, both sides draw the same masks."""

    def drop(y, is_cross=False):
        y = y * F.dropout(torch.ones(y.shape), 0.3)
        return y if is_cross else y * F.dropout(torch.ones(BATCH, 1, 1), 0.25)

    options = options | dict(hidden_dropout=0.3, drop_path_rate=0.25, attn_input_format="bshd")
    compare((options, {}), "cpu", drop=drop)
    compare((options | dict(attention_dropout=0.5), {}), "cpu", lambda layer: layer.eval())


@pytest.mark.parametrize("call", [{}, masked("padding", padding(QUERIES, 5, 5))])
def test_attention_dropout_drops_whole_heads_of_a_lone_key(call):
    layer, seen = build(attention_dropout=0.5, window_size=(0, 0) if call else None), []
    layer.self_attention.core_attention.register_forward_hook(lambda *x: seen.append(x[-1]))
    x = normal(QUERIES, BATCH, HIDDEN)
    layer(x, **call), layer.eval()(x, **call)
    dropped, whole = (y[:, :, 0] for y in seen)
    kept = (dropped != 0).any(-1, keepdim=True)
    assert 0 < kept.sum() < kept.numel()
    torch.testing.assert_close(dropped, 2 * whole * kept)


def test_a_tracker_lends_its_random_numbers():
    @contextlib.contextmanager
    def fork():
        with torch.random.fork_rng([]):
            torch.manual_seed(5)
            yield

    def tracker():
        return types.SimpleNamespace(fork=fork)

    layer = build(get_rng_state_tracker=tracker, attention_dropout=0.5)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(0).get_state())
    for weight in (layer.self_attention.proj.weight, layer.layernorm_mlp.fc1_weight):
        with fork():
            assert torch.equal(weight, torch.empty_like(weight).normal_(std=0.023))
    x = normal(QUERIES, BATCH, HIDDEN).requires_grad_()
    plain, again = (layer(x, checkpoint_core_attention=each) for each in (False, True))
    assert torch.equal(plain, again)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (plain, again)))


@pytest.mark.parametrize("case", ["llama", "sinks", "output_norm", "l2"])
def test_bfloat16_by_autocast_or_by_its_parameters(torch_device, case):
    options, call = tree_map_only(torch.Tensor, lambda t: t.to(torch_device), CASES[case])
    layer = build(torch_device, **options, params_dtype=torch.bfloat16)
    x = normal(QUERIES, BATCH, HIDDEN).to(torch_device).bfloat16()
    weights = {name: weight.double() for name, weight in layer.named_parameters()}
    wanted, results = (
        transformer_layer(x.double(), weights, SIZES | options | call),
        [layer(x, **call)],
    )
    with torch.autocast(torch_device, torch.bfloat16):
        results.append(layer.float()(x.float(), **call))
    for y in results:
        assert y.dtype == torch.bfloat16
        # Each of two residual sums and the last norm rounds by up to 2^-8.
        torch.testing.assert_close(y.double(), wanted, rtol=3 * 2**-8, atol=2**-9)


def keys(**modules):
    return [
        f"{module.replace('__', '.')}.{name}"
        for module, names in modules.items()
        for name in [*names.split(), "_extra_state"]
    ]


NORM = "layer_norm_weight layer_norm_bias"


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (
            DECODER,
            keys(
                self_attention__layernorm_qkv=f"{NORM} query_weight key_weight value_weight "
                "query_bias key_bias value_bias",
                self_attention__core_attention="",
                self_attention__proj="weight bias",
                inter_attention__layernorm_query=f"{NORM} query_weight query_bias",
                inter_attention__key_value="key_weight value_weight key_bias value_bias",
                inter_attention__core_attention="",
                inter_attention__proj="weight bias",
                layernorm_mlp=f"{NORM} fc1_weight fc1_bias fc2_weight fc2_bias",
            ),
        ),
        (
            dict(fuse_qkv_params=True, output_layernorm=True, bias=False, normalization="RMSNorm")
            | dict(qk_norm_type="LayerNorm", softmax_type="learnable"),
            keys(
                self_attention__q_norm="weight bias",
                self_attention__k_norm="weight bias",
                self_attention__qkv="weight",
                self_attention__core_attention="softmax_offset",
                self_attention__proj="weight",
                layernorm_mlp="layer_norm_weight fc1_weight fc2_weight",
                layernorm="weight",
            ),
        ),
    ],
)
def test_the_state_dict_has_transformer_engines_keys_in_order(options, wanted):
    layer = build(**options)
    assert list(layer.state_dict()) == wanted
    layer.load_state_dict(layer.state_dict())
    scales = {"self_attention.proj._extra_state": torch.ones(9, dtype=torch.uint8)}
    with pytest.raises(ValueError, match="FP8 scales"):
        layer.load_state_dict(layer.state_dict() | scales)


@pytest.mark.parametrize("deferred", [False, True])
def test_first_values(deferred):
    layer = build(
        "meta" if deferred else "cpu",
        **DECODER,
        init_method=lambda x: x.fill_(2),
        output_layer_init_method=lambda x: x.fill_(3),
        output_layernorm=True,
        qk_norm_type="LayerNorm",
        softmax_type="learnable",
    )
    if deferred:
        for module in layer.to_empty(device="cpu").modules():
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
    rules = {"bias|offset": 0, "norm.weight": 1, "(proj.|fc2_)weight": 3, "weight": 2}
    for name, weight in layer.named_parameters():
        wanted = next(value for end, value in rules.items() if re.search(f"({end})$", name))
        assert weight.unique().tolist() == [wanted], name


@pytest.mark.parametrize("norm", ["L2Normalization", "RMSNorm"])
def test_a_pickle_names_only_the_public_module(norm):
    layer, x = build(qk_norm_type=norm), normal(QUERIES, BATCH, HIDDEN)
    stored = pickle.dumps(layer, 0)
    assert set(re.findall(rb"gatefuse[\w.]*", stored)) == {b"gatefuse.compat.transformer_engine"}
    assert torch.equal(pickle.loads(stored)(x), layer(x))


@pytest.mark.parametrize(
    "options",
    [
        dict(tp_size=2),
        dict(tp_group=object),
        dict(fuse_wgrad_accumulation=True),
        dict(softcap=30.0),
        dict(attn_input_format="thd"),
        dict(layer_type="both"),
        dict(normalization="GroupNorm"),
        dict(qk_norm_type="GroupNorm"),
        dict(softmax_type="sparse"),
        dict(activation="gelu_erf"),
        dict(num_gqa_groups=3),
        dict(hidden_dropout=1.5),
        dict(attention_dropout=-1),
        dict(drop_path_rate=2),
        *(each | dict(parallel_attention_mlp=True) for each in (DECODER, AFTER_NORM)),
        dict(output_layernorm=True, parallel_attention_mlp=True),
    ],
)
def test_the_constructor_refuses_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} is "):
        build(**options)


MEMORY = dict(encoder_output=normal(KEYS, BATCH, HIDDEN))


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        *(
            ({}, {name: value}, f"{name} is ")
            for name, value in dict(
                softcap=30.0,
                inference_params="a cache",
                cu_seqlens_q=starts(0, 1, 2),
                cu_seqlens_kv=starts(0, 1, 2),
                cu_seqlens_q_padded=starts(0, 1, 2),
                cu_seqlens_kv_padded=starts(0, 1, 2),
                pad_between_seqs=True,
                thd_attention_policies=[],
                thd_attention_policy_dispatch="grouped",
                self_attn_mask_type="triangular",
                attention_mask=PADDED,
                window_size=(-2, 1),
                enc_dec_attn_mask=PADDED,
                core_attention_bias_type="relative",
                core_attention_bias=normal(5, 5),
                alibi_slopes=normal(4),
                **MEMORY,
            ).items()
        ),
        ({}, dict(hidden_states=normal(5, HIDDEN)), "hidden_states has shape"),
        ({}, dict(rotary_pos_emb=normal(4, 1, 1, 6)), "rotary_pos_emb has shape"),
        ({}, masked("padding"), "self_attn_mask_type is 'padding', which needs attention_mask"),
        ({}, masked("padding", PADDED.float()), "attention_mask has the dtype"),
        ({}, masked("padding", PADDED[:, 0, 0]), "attention_mask has shape"),
        ({}, masked("padding", cu_seqlens_q=starts(0, 1)), "cu_seqlens_q has shape"),
        (
            {},
            masked("padding", cu_seqlens_q=starts(0, 2, 6), cu_seqlens_kv=starts(0, 1, 6)),
            "cu_seqlens_kv is given",
        ),
        ({}, masked("arbitrary"), "attention_mask is a NoneType"),
        ({}, masked("arbitrary", PADDED[None]), "attention_mask has shape"),
        ({}, biased("post_scale_bias"), "core_attention_bias is a NoneType"),
        ({}, biased("alibi", alibi_slopes=normal(3)), "alibi_slopes has shape"),
        (DECODER, {}, "encoder_output is None"),
        (DECODER, dict(encoder_output=normal(KEYS, 1, HIDDEN)), "encoder_output has a batch"),
        (DECODER, MEMORY | crossed("padding", PADDED), "enc_dec_attn_mask must be a pair"),
        (DECODER, MEMORY | crossed("no_mask", PADDED), "enc_dec_attn_mask is given"),
    ],
)
def test_forward_refuses_by_name(options, call, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        build(**options)(**dict(hidden_states=normal(QUERIES, BATCH, HIDDEN)) | call)


def test_a_causal_mask_sees_nothing_of_a_window_to_the_right():
    with pytest.warns(UserWarning, match="sees nothing to the right"):
        compare(({}, masked("causal", window_size=(2, 3))), "cpu")


def test_a_causal_window_alone_makes_nothing_causal():
    with pytest.warns(UserWarning, match="window_size is"):
        compare(({}, masked("no_mask", window_size=(-1, 0))), "cpu")
