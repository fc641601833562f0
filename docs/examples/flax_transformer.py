"""Trains a Flax transformer block with block-sparse weights and attention, on a GPU or the CPU."""

import math

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import maskforge.jax as mfj
from maskforge import Mask, patterns

SYMBOLS, TOKENS, WIDTH, BATCH, STEPS = 16, 64, 64, 8, 80
DTYPE = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


class BlockSparseLinear(nnx.Module):
    def __init__(self, mask: Mask, rngs: nnx.Rngs) -> None:
        self.mask = mask
        values = jax.random.normal(rngs.params(), (mask.blocks, *mask.block))
        self.values = nnx.Param(values / math.sqrt(mask.shape[1] * mask.density))
        self.bias = nnx.Param(jnp.zeros(mask.shape[0]))

    def __call__(self, x: jax.Array) -> jax.Array:
        values, bias = self.values[...].astype(x.dtype), self.bias[...].astype(x.dtype)
        return mfj.linear(x, values, self.mask, bias)


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.symbols = nnx.Embed(SYMBOLS, WIDTH, dtype=DTYPE, rngs=rngs)
        self.positions = nnx.Embed(TOKENS, WIDTH, dtype=DTYPE, rngs=rngs)
        self.qkv = BlockSparseLinear(patterns.equal_rows((3 * WIDTH, WIDTH), 16, 0.5), rngs)
        self.near = patterns.sliding_window((TOKENS, TOKENS), 16, 16)
        self.head = nnx.Linear(WIDTH, SYMBOLS, rngs=rngs)

    def __call__(self, text: jax.Array) -> jax.Array:
        x = 4 * (self.symbols(text) + self.positions(jnp.arange(TOKENS)))
        q, k, v = jnp.split(self.qkv(x)[..., None, :], 3, axis=-1)  # one head
        mixed = mfj.attention(q, k, v, self.near, is_causal=True)
        return jnp.asarray(self.head(x + mixed[..., 0, :]))


@nnx.jit
def step(model: Model, optimizer: nnx.Optimizer[Model], key: jax.Array) -> jax.Array:
    """Each token must name the one five places before it, which only attention can tell it."""
    text = jax.random.randint(key, (BATCH, TOKENS), 0, SYMBOLS)

    def loss(model: Model) -> tuple[jax.Array, jax.Array]:
        logits, labels = model(text)[:, 5:], text[:, :-5]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), (logits.argmax(-1) == labels).mean()

    gradients, hits = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return jnp.asarray(hits)


model = Model(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
accuracies = [step(model, optimizer, key) for key in jax.random.split(jax.random.key(0), STEPS)]
print(f"On fresh text, the accuracy went from {accuracies[0]:.1%} to {accuracies[-1]:.1%}.")
