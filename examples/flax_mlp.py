"""Trains a Flax MLP by gatefuse's gated_mlp, data and tensor parallel, beside a stock one.

On a CPU it makes four devices. It checks that both models learn alike, and gathers nothing.
It needs flax and optax.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import gatefuse.jax as gf

TOKENS, HIDDEN, INTERMEDIATE, STEPS = 256, 64, 512, 60


def stock_mlp(x: jax.Array, w_gate: jax.Array, w_up: jax.Array, w_down: jax.Array) -> jax.Array:
    return (jax.nn.silu(x @ w_gate) * (x @ w_up)) @ w_down


class GatedMLP(nnx.Module):
    def __init__(self, mlp, rngs: nnx.Rngs) -> None:
        def linear(inputs: int, outputs: int, *sharding: str | None) -> nnx.Linear:
            init = nnx.with_partitioning(nnx.initializers.lecun_normal(), sharding)
            return nnx.Linear(inputs, outputs, use_bias=False, kernel_init=init, rngs=rngs)

        self.gate = linear(HIDDEN, INTERMEDIATE, None, "model")
        self.up = linear(HIDDEN, INTERMEDIATE, None, "model")
        self.down = linear(INTERMEDIATE, HIDDEN, "model", None)
        self.mlp = mlp

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.mlp(x, self.gate.kernel[...], self.up.kernel[...], self.down.kernel[...])


def train(mlp, x: jax.Array, target: jax.Array) -> tuple[list[float], str]:
    """Returns the losses, and the text of the compiled step."""
    graph, weights = nnx.split(GatedMLP(mlp, nnx.Rngs(0)))
    optimizer = optax.adam(3e-3)

    def loss_of(weights, x, target):
        return jnp.mean((nnx.merge(graph, weights)(x) - target) ** 2)

    @jax.jit
    def step(weights, state, x, target):
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, target)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, loss

    state, losses = optimizer.init(weights), []
    for _ in range(STEPS):
        weights, state, loss = step(weights, state, x, target)
        losses.append(float(loss))
    return losses, step.lower(weights, state, x, target).compile().as_text()


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_default_matmul_precision", "highest")
    model_shards = 2 if jax.device_count() % 2 == 0 else 1
    shape = jax.device_count() // model_shards, model_shards
    mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Auto, AxisType.Auto))

    x = np.random.default_rng(0).normal(size=(TOKENS, HIDDEN)).astype("float32")
    x, target = jax.device_put((x, np.sin(2 * x)), NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        ours, compiled = train(
            functools.partial(gf.gated_mlp, act="silu", transposed=True), x, target
        )
        stock, _ = train(stock_mlp, x, target)

    for step in (*range(0, STEPS, 20), STEPS - 1):
        print(f"step {step:2}: gatefuse {ours[step]:.5f}, stock {stock[step]:.5f}")
    np.testing.assert_allclose(ours, stock, rtol=1e-3)
    assert "all-gather" not in compiled
    print(f"mesh {dict(mesh.shape)} on {jax.default_backend()}: no all-gather in the step")


if __name__ == "__main__":
    main()
