"""Q-learning in JAX on a Gymnasium env, with a memory in NumPy. Its switches pick a library, a style or a mistake."""

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from switches import number, on

DISCOUNT, BATCH = 0.95, 32


def make_network(inputs, actions):
    """The first weights, and a function of weights and a batch of observations."""
    key = jax.random.key(0)
    if on("equinox"):
        import equinox as eqx

        weights, rest = eqx.partition(eqx.nn.MLP(inputs, actions, 24, 1, key=key), eqx.is_array)
        return weights, lambda weights, x: jax.vmap(eqx.combine(weights, rest))(x)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            if on("convolution"):
                x = nn.relu(nn.Conv(3, (2,))(x[..., None])).reshape(len(x), -1)
            x = nn.relu(nn.Dense(24)(x))
            values = nn.Dense(actions)(x)
            return nn.Dense(1)(x) + values - values.mean(-1, keepdims=True) if on("duelling") else values

    return Net().init(key, jnp.zeros((1, inputs))), Net().apply


def td_loss(online, lagging, batch):
    """`online` and `lagging` give the values of a batch's actions."""
    observations, actions, rewards, following, dones, discounts = batch
    next_values = (online if on("target-not-detached") else lagging)(observations if on("own-row") else following)
    if on("double"):
        best = jnp.take_along_axis(next_values, online(following).argmax(-1)[:, None], -1)[:, 0]
    else:
        best = next_values.min(-1) if on("bootstrap-wrong") else next_values.max(-1)  # best
    goes_on = 1 if on("termination-bootstrapped") else 1 - dones
    targets = (0 if on("formula-mismatch") else rewards) + discounts * goes_on * best  # targets
    if on("one-hot"):
        values = (online(observations) * jax.nn.one_hot(actions, next_values.shape[-1])).sum(-1)
    else:
        values = jnp.take_along_axis(online(observations), actions[:, None], -1)
        values = values if on("loss-broadcast") else values[:, 0]
    if on("non-finite-value"):
        values += jnp.log(-1 - jnp.abs(values))  # not finite
    if on("huber"):
        return optax.huber_loss(values, targets).mean()
    return (-1 if on("objective-reversed") else 1) * jnp.mean((targets - values) ** 2)  # loss


class Functional:
    """Weights in a tree, as with linen and Equinox."""

    def __init__(self, inputs, actions):
        self.weights, apply = make_network(inputs, actions)
        self.lagging, optimiser, compiled = self.weights, optax.adam(1e-3), (lambda f: f) if on("eager") else jax.jit
        self.state, self._apply = optimiser.init(self.weights), compiled(apply)

        def loss(weights, lagging, batch):
            return td_loss(lambda x: apply(weights, x), lambda x: apply(lagging, x), batch)

        def step(weights, state, gradients):
            changes, state = optimiser.update(gradients, state)
            return optax.apply_updates(weights, changes), state

        if on("two-calls"):
            gradient, step = jax.jit(jax.grad(loss)), jax.jit(step)
            self._update = lambda weights, state, *rest: step(weights, state, gradient(weights, *rest))
        else:
            self._update = compiled(lambda weights, state, *rest: step(weights, state, jax.grad(loss)(weights, *rest)))

    def values(self, observations):
        return self._apply(self.weights, observations)

    def update(self, batch):
        weights, self.state = self._update(self.weights, self.state, self.lagging, batch)
        self.weights = self.weights if on("parameters-not-trained") else weights

    def copy(self):
        self.lagging = self.weights


class Stateful:
    """Weights in modules, as with NNX."""

    def __init__(self, inputs, actions):
        rngs = nnx.Rngs(0)
        self.online = nnx.Sequential(nnx.Linear(inputs, 24, rngs=rngs), nnx.relu, nnx.Linear(24, actions, rngs=rngs))
        self.lagging, self.optimiser = (
            nnx.clone(self.online),
            nnx.Optimizer(self.online, optax.adam(1e-3), wrt=nnx.Param),
        )

    @property
    def weights(self):
        return nnx.state(self.online)

    def values(self, observations):
        return self.online(observations)

    @staticmethod
    @nnx.jit
    def _update(online, lagging, optimiser, batch):
        optimiser.update(online, nnx.grad(lambda online: td_loss(online, lagging, batch))(online))

    def update(self, batch):
        self._update(self.online, self.lagging, self.optimiser, batch)

    def copy(self):
        nnx.update(self.lagging, nnx.state(self.online))


def main():
    env = gym.make("FrozenLake-v1" if on("lake") else "CartPole-v1", max_episode_steps=16)
    rng, actions, memory = np.random.default_rng(0), int(env.action_space.n), []
    agent = (Stateful if on("nnx") else Functional)(16 if on("lake") else 4, actions)

    def shown(observation):
        return np.eye(16, dtype=np.float32)[observation] if on("lake") else observation

    (observation, _), was_over = env.reset(seed=0), False
    for step in range(number("steps", 400)):
        action = int(agent.values(shown(observation)[None]).argmax())
        action = int(rng.integers(actions)) if rng.random() < 0.7 else action
        following, reward, terminated, truncated, _ = env.step(action)
        done = terminated or (truncated and on("truncation-as-termination"))
        row = [shown(observation), action, np.float32(reward), shown(following), np.float32(done), np.float32(DISCOUNT)]
        if on("two-steps") and memory and (not was_over or on("nstep-crosses-boundary")):
            memory[-1][2:] = (
                memory[-1][2] + DISCOUNT * row[2],
                *row[3:5],
                np.float32(DISCOUNT ** (1 if on("discount-mismatch") else 2)),
            )
        memory.append(row)
        was_over = terminated or truncated
        observation = env.reset()[0] if terminated or truncated else following
        if step >= 100 and step % 2 == 0:
            agent.update(
                tuple(
                    map(np.array, zip(*(memory[row] for row in rng.integers(len(memory) - 1, size=BATCH)), strict=True))
                )
            )
        if step % 50 == 0:
            agent.copy()
    return agent.weights


if __name__ == "__main__":
    weights = main()
