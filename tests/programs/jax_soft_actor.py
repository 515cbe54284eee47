"""SAC in Flax on a Gymnasium env, with its twin critics under one vmap. With a switch it is TD3."""

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from switches import on

DISCOUNT, TEMPERATURE = 0.9, 0.2


class Critic(nn.Module):
    @nn.compact
    def __call__(self, observations, actions):
        return nn.Dense(1)(nn.relu(nn.Dense(16)(jnp.concatenate([observations, actions], -1))))[..., 0]


class Actor(nn.Module):
    @nn.compact
    def __call__(self, observations, key):
        hidden = nn.relu(nn.Dense(16)(observations))
        means = nn.Dense(1)(hidden)
        if on("deterministic"):
            return 2 * jnp.tanh(means), 0.0
        log_stds = nn.Dense(1)(hidden).clip(-3, 1)
        raw = means + jnp.exp(log_stds) * jax.random.normal(key, means.shape)
        density = -0.5 * jnp.square((raw - means) / jnp.exp(log_stds)) - log_stds - 0.9189385
        density = jax.scipy.stats.norm.logpdf(raw, means, jnp.exp(log_stds)) if on("logpdf") else density
        return 2 * jnp.tanh(raw), (density - jnp.log(2 * (1 - jnp.tanh(raw) ** 2) + 1e-6)).sum(-1)


def main():
    env, rng, key = gym.make("Pendulum-v1", max_episode_steps=25), np.random.default_rng(0), jax.random.key(0)
    twins = nn.vmap(Critic, variable_axes={"params": 0}, split_rngs={"params": True}, in_axes=None, axis_size=2)()
    blank = jnp.zeros((1, 3))
    actor = TrainState.create(apply_fn=Actor().apply, params=Actor().init(key, blank, key), tx=optax.adam(1e-3))
    critics = TrainState.create(apply_fn=twins.apply, params=twins.init(key, blank, blank[:, :1]), tx=optax.adam(1e-3))

    @jax.jit
    def update(actor, critics, lagging, key, observations, actions, rewards, following):
        next_actions, log_probs = actor.apply_fn(actor.params, following, key)
        both = twins.apply(lagging, following, next_actions)
        bonus = (1 if on("entropy-reversed-target") else -1) * TEMPERATURE * log_probs
        targets = rewards + DISCOUNT * ((both.max(0) if on("bootstrap-wrong") else both.min(0)) + bonus)

        def critic_loss(weights):
            return ((twins.apply(weights, observations, actions) - targets) ** 2).mean(1).sum()

        critics = critics.apply_gradients(grads=jax.grad(critic_loss)(critics.params))

        def actor_loss(weights):
            own, log_probs = actor.apply_fn(weights, observations, key)
            values = twins.apply(critics.params, observations, actions if on("stored-actions") else own).min(0)
            cost = (-1 if on("entropy-reversed") else 1) * TEMPERATURE * log_probs
            return jnp.mean(cost + values if on("objective-reversed") else cost - values)

        actor = actor.apply_gradients(grads=jax.grad(actor_loss)(actor.params))
        return actor, critics, optax.incremental_update(critics.params, lagging, 0.01)

    act, lagging, memory = jax.jit(actor.apply_fn), critics.params, []
    observation, _ = env.reset(seed=0)
    for step, one in enumerate(jax.random.split(key, 200)):
        action = np.clip(act(actor.params, observation[None], one)[0][0] + rng.normal(0, 0.1), -2, 2).astype(np.float32)
        following, reward, _, truncated, _ = env.step(action)
        memory.append((observation, action, np.float32(reward), following))
        observation = env.reset()[0] if truncated else following
        if step >= 60:
            batch = map(np.array, zip(*(memory[row] for row in rng.integers(len(memory), size=32)), strict=True))
            actor, critics, lagging = update(actor, critics, lagging, one, *batch)
    return actor.params


if __name__ == "__main__":
    weights = main()
