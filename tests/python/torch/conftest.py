import pytest
import torch


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def calls(monkeypatch):
    """The names of the gatefuse functions that patched modules have called."""
    from gatefuse.torch._patch import dense, experts

    seen = []
    glu, apply = dense.apply_spec, dense.apply

    def counted_glu(*args):
        seen.append("glu")
        return glu(*args)

    def counted_layer(recipe, operands, *rest):
        dense = "gated_linear" if operands[3] is None else "gated_mlp"
        seen.append(dense if len(operands[1].shape) == 2 else "moe_mlp")
        try:
            return apply(recipe, operands, *rest)
        except (TypeError, ValueError):  # refused, and so the module's own forward runs
            seen.pop()
            raise

    monkeypatch.setattr(dense, "apply_spec", counted_glu)
    monkeypatch.setattr(dense, "apply", counted_layer)
    monkeypatch.setattr(experts, "apply", counted_layer)
    return seen
