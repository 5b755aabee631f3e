"""Names, ids and parameters."""

import copy
import pickle

import pytest

import gatefuse
from gatefuse import Activation
from gatefuse._activation import DEFINITIONS

# Ids are part of the ABI: this list may grow, but never change.
RELEASED = (
    "sigmoid relu relu2 fatrelu silu gelu_erf gelu_tanh gelu_quick clamped_silu step_silu situ"
)


def test_ids_have_no_gaps_and_never_move():
    assert [d.id for d in DEFINITIONS.values()] == list(range(1, len(DEFINITIONS) + 1))
    assert " ".join(gatefuse.activations()).startswith(RELEASED)


def test_no_name_has_two_meanings():
    words = [word for d in DEFINITIONS.values() for word in (d.name, *d.aliases)]
    assert len(words) == len(set(words))
    assert all(word == word.lower() for word in words)


@pytest.mark.parametrize(
    ("alias", "name"),
    [("SwiGLU", "silu"), ("REGLU", "relu"), ("sreglu", "relu2"), ("GLU", "sigmoid")],
)
def test_aliases(alias, name):
    assert Activation(alias).name == name


@pytest.mark.parametrize("name", ["gelu", "geglu", "GeLU"])
def test_a_bare_gelu_is_refused(name):
    with pytest.raises(ValueError, match=r"different functions.*gelu_erf, gelu_tanh, gelu_quick"):
        Activation(name)


@pytest.mark.parametrize("name", ["", "silu ", "swiglu swish", "silu\0x"])
def test_other_names_are_refused(name):
    with pytest.raises(ValueError, match="no activation"):
        Activation(name)


@pytest.mark.parametrize(
    ("name", "params", "error", "message"),
    [
        ("silu", {"limit": 7}, ValueError, "no parameter limit; it takes none"),
        ("clamped_silu", {"limit": 7, "beta": 1}, ValueError, "takes limit, alpha, offset"),
        ("clamped_silu", {"alpha": 1}, ValueError, "needs its parameter limit"),
        ("clamped_silu", {"limit": -1}, ValueError, "limit of clamped_silu is -1.*positive"),
        ("clamped_silu", {"limit": 7, "alpha": 0}, ValueError, "alpha of clamped_silu is 0"),
        ("situ", {"beta1": float("inf"), "beta2": 1}, ValueError, "beta1 of situ is inf"),
        ("fatrelu", {"threshold": float("nan")}, ValueError, "must be finite"),
        ("fatrelu", {"threshold": float("inf")}, ValueError, "must be finite"),
        ("fatrelu", {"threshold": "1"}, TypeError, "must be a number"),
    ],
)
def test_bad_parameters(name, params, error, message):
    with pytest.raises(error, match=message):
        Activation(name, **params)


def test_an_activation_is_a_value():
    act = Activation("Clamped_SwiGLU", limit=7)
    assert act.params == {"limit": 7, "alpha": 1, "offset": 0}
    assert act == pickle.loads(pickle.dumps(act)) == copy.deepcopy(act) == eval(repr(act))
    assert len({act, Activation("clamped_silu", limit=7.0, alpha=1)}) == 1
    assert act != Activation("clamped_silu", limit=8)
