"""A2C in JAX on Gymnasium envs, with its advantages in NumPy and its weights in plain arrays."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from switches import number, on

DISCOUNT, TRACE, ENVS, STEPS = 0.98, 0.8, 4, 16


@jax.jit
def forward(weights, observations):
    hidden = jnp.tanh(observations @ weights["body"] + weights["bias"])
    return jax.nn.log_softmax(hidden @ weights["policy"]), hidden @ weights["value"]


@jax.jit
def update(weights, observations, actions, advantages, returns, is_real):
    def loss(weights):
        log_probs, values = forward(weights, observations)
        chosen = log_probs[jnp.arange(len(actions)), actions]
        weighting = returns - values if on("target-not-detached") else advantages
        return jnp.mean(is_real * (0.25 * (returns - values) ** 2 - chosen * weighting))  # loss

    rate = -0.01 if on("objective-reversed") else 0.01
    return jax.tree.map(lambda one, gradient: one - rate * gradient, weights, jax.grad(loss)(weights))


def evaluate(weights, env):
    observation, is_over = env.reset(seed=1)[0], False
    while not is_over:
        observation, _, terminated, truncated, _ = env.step(int(forward(weights, observation[None])[0].argmax()))
        is_over = terminated or truncated


def main():
    jax.clear_caches()  # The switches are read as the functions are traced.
    rng, for_evaluation = np.random.default_rng(0), gym.make("CartPole-v1")
    mode = "NextStep" if on("autoreset-step-stored") else "SameStep"
    envs = gym.vector.SyncVectorEnv(
        [lambda: gym.make("CartPole-v1", max_episode_steps=number("limit", 20))] * ENVS, autoreset_mode=mode
    )
    shapes = {"body": (4, 16), "bias": (16,), "policy": (16, 2), "value": (16,)}
    weights = {name: jnp.asarray(rng.normal(0, 0.4, shape), jnp.float32) for name, shape in shapes.items()}
    observations, _ = envs.reset(seed=0)
    for count in range(number("updates", 12)):
        rows = []
        for _ in range(STEPS):
            log_probs, values = map(np.asarray, forward(weights, observations))
            actions = (log_probs + rng.gumbel(size=log_probs.shape)).argmax(-1)
            following, rewards, terminated, truncated, info = envs.step(actions)
            for env in np.flatnonzero(truncated & ~terminated & (not on("truncation-as-termination"))):
                final = info.get("final_obs", following)[env]
                rewards[env] += DISCOUNT * float(forward(weights, final[None])[1][0])
            rows.append((observations, actions, rewards, terminated | truncated, values))
            observations = following
        seen, actions, rewards, dones, values = map(np.array, zip(*rows, strict=True))
        dones = np.roll(dones, 1, axis=0) if on("dones-shifted") else dones
        next_values, later = np.concatenate([values[1:], [forward(weights, observations)[1]]]), 0
        advantages = np.zeros((STEPS, ENVS), np.float32)
        for row in reversed(range(STEPS)):
            error = rewards[row] + DISCOUNT * next_values[row] * ~dones[row] - values[row]
            advantages[row] = later = error + DISCOUNT * TRACE * ~dones[row] * later  # advantages
        batch = (
            seen.reshape(-1, 4),
            *(one.ravel() for one in (actions, advantages, advantages + values, 1 + 0 * values)),
        )
        if on("padded"):
            batch = [np.concatenate([one, np.zeros_like(one)]) for one in batch]
        weights = update(weights, *batch)
        if on("evaluates") and count % 4 == 0:
            evaluate(weights, for_evaluation)
    return weights


if __name__ == "__main__":
    weights = main()
