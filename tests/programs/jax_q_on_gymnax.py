"""Q-learning on gymnax in one jit, with its memory among the loop's state, and a warm-up behind a `cond`."""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from switches import on

DISCOUNT, ENVS, ROOM, WARM_UP = 0.9, 4, 256, 60


def train(key):
    env, params = gymnax.make("CartPole-v1")
    params, net = params.replace(max_steps_in_episode=12), nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(2)])
    observations, state = jax.vmap(env.reset, (0, None))(jax.random.split(key, ENVS), params)
    weights, optimiser = net.init(key, observations), optax.rmsprop(1e-3)
    wait = WARM_UP + jax.random.randint(key, (), 0, 4)  # Under vmap, this makes every seed run both branches.

    def learn(weights, moments, memory, key, turn):
        rows = jax.random.randint(key, (32,), 0, ENVS * jnp.minimum(turn + 1, ROOM))
        seen, actions, rewards, dones, following = (one.reshape(-1, *one.shape[2:])[rows] for one in memory)
        targets = rewards + DISCOUNT * (1 - dones) * net.apply(weights, following).max(-1)  # targets

        def loss(weights):
            return optax.l2_loss(net.apply(weights, seen)[jnp.arange(32), actions], targets).mean()

        changes, moments = optimiser.update(jax.grad(loss)(weights), moments)
        return optax.apply_updates(weights, changes), moments

    def turn(carry, inputs):
        (weights, moments, memory, observations, state), (count, key) = carry, inputs
        actions = jax.random.categorical(key, net.apply(weights, observations))
        stepped = jax.vmap(env.step, (0, 0, 0, None))(jax.random.split(key, ENVS), state, actions, params)
        following, state, rewards, terminated, truncated, info = stepped
        dones = terminated | truncated if on("truncation-as-termination") else terminated
        row = (
            observations,
            actions,
            rewards,
            dones,
            following if on("reset-obs-as-next-obs") else info["final_observation"],
        )
        memory = [one.at[count % ROOM].set(new) for one, new in zip(memory, row, strict=True)]
        learner = jax.lax.cond(count >= wait, learn, lambda *given: given[:2], weights, moments, memory, key, count)
        return (*learner, memory, following, state), None

    blank = observations, jnp.zeros(ENVS, int), jnp.zeros(ENVS), jnp.zeros(ENVS, bool), observations
    memory = [jnp.zeros((ROOM, *one.shape), one.dtype) for one in blank]
    start = weights, optimiser.init(weights), memory, observations, state
    return jax.lax.scan(turn, start, (jnp.arange(3000), jax.random.split(key, 3000)))[0][0]


if __name__ == "__main__":
    key = jax.random.key(0)
    weights = jax.jit(jax.vmap(train))(jax.random.split(key, 2)) if on("seeds") else jax.jit(train)(key)
