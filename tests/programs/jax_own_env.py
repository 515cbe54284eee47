"""A recurrent critic in plain JAX, on an env that is a few lines of the program: a bit is shown, and paid for later."""

import jax
import jax.numpy as jnp
from switches import on

ENVS, STEPS, DELAY = 8, 16, 4


def think(weights, memory, row):
    observations, starts = row
    memory = jnp.tanh(observations @ weights["input"] + (memory * (1 - starts)) @ weights["memory"])
    return memory, (memory @ weights["value"])[:, 0]


def update(weights, key):
    def act(carry, inputs):
        (bits, memory), (time, key) = carry, inputs
        starts, dones = time % DELAY == 0, time % DELAY == DELAY - 1
        bits = jnp.where(starts, jax.random.bernoulli(key, shape=(ENVS,)), bits)
        observations = jnp.stack([bits * starts, jnp.ones(ENVS)], -1)
        memory, values = think(weights, memory, (observations, starts))
        return (bits, memory), (observations, starts, dones, 1.0 * bits * dones, values)

    empty, inputs = jnp.zeros((ENVS, 6)), (jnp.arange(STEPS), jax.random.split(key, STEPS))
    observations, starts, dones, rewards, values = jax.lax.scan(act, (jnp.zeros(ENVS, bool), empty), inputs)[1]
    targets = rewards[:-1] + 0.8 * ~dones[:-1, None] * values[1:]

    def loss(weights):
        rows = observations, dones if on("recurrent-state-mismatch") else starts
        return jnp.mean((jax.lax.scan(lambda *given: think(weights, *given), empty, rows)[1][:-1] - targets) ** 2)

    return jax.tree.map(lambda one, gradient: one - 0.1 * gradient, weights, jax.grad(loss)(weights))


if __name__ == "__main__":
    keys, shapes = jax.random.split(jax.random.key(0), 100), {"input": (2, 6), "memory": (6, 6), "value": (6, 1)}
    weights = {
        name: 0.4 * jax.random.normal(key, shape) for key, (name, shape) in zip(keys, shapes.items(), strict=False)
    }
    for key in keys:
        weights = jax.jit(update)(weights, key)
