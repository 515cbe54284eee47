"""PPO on gymnax, with the whole training in one jit. Its switches are styles, and mistakes in any part of it."""

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from gymnax.wrappers.compat import LegacyStepAPIWrapper
from switches import number, on

DISCOUNT, TRACE, CLIP, MEMORY = 0.97, 0.9, 0.2, 8


class Agent(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, memory, observations, starts):
        """Observations are (T, N, ...), and `starts` (T, N) says which of them begin an episode."""
        dtype = jnp.bfloat16 if on("bfloat16") else None
        x = observations.reshape(*starts.shape, -1)
        x = nn.tanh(nn.Dense(16, dtype=dtype)(x)).astype(jnp.float32)
        if on("recurrent"):

            def remember(cell, memory, row):
                return cell(jnp.where(row[1][:, None], 0.0, memory), row[0])

            unrolled = nn.scan(remember, variable_broadcast="params", split_rngs={"params": False})
            memory, x = unrolled(nn.GRUCell(MEMORY), memory, (x, starts))
        log_std = self.param("log_std", nn.initializers.zeros, (self.outputs,)) if on("continuous") else None
        if on("one-head"):
            both = nn.Dense(self.outputs + 1)(x)
            return memory, (both[..., :-1], log_std), both[..., -1]
        return memory, (nn.Dense(self.outputs)(x), log_std), nn.Dense(1)(x)[..., 0]


def sample(key, policy):
    outputs, log_std = policy
    if log_std is None:
        return jax.random.categorical(key, outputs)
    return outputs + jnp.exp(log_std) * jax.random.normal(key, outputs.shape)


def score(policy, actions):
    """The log-probabilities of the actions, and the policy's entropy."""
    outputs, log_std = policy
    if log_std is not None:
        density = -0.5 * ((actions - outputs) / jnp.exp(log_std)) ** 2 - log_std - 0.9189385
        return density.sum(-1), log_std.sum()
    log_probs = jax.nn.log_softmax(outputs)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    if on("cross-entropy"):
        return -optax.softmax_cross_entropy_with_integer_labels(outputs, actions), entropy
    return jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0], entropy


def estimate(steps, last_values):
    """(T, N) advantages."""

    def back(carry, step):
        later, next_values = carry
        goes_on = 1 - (step["start"] if on("dones-shifted") else step["done"])
        error = step["reward"] + DISCOUNT * next_values * goes_on - step["value"]  # error
        advantage = error + DISCOUNT * TRACE * (1 if on("boundary-ignored") else goes_on) * later  # advantage
        return (advantage, step["value"]), advantage

    start = jnp.zeros_like(last_values), 0 * last_values if on("tail-not-bootstrapped") else last_values
    return jax.lax.scan(back, start, steps, reverse=not on("formula-mismatch-forwards"))[1]


def make_train():
    name = "Pendulum-v1" if on("continuous") else "Catch-bsuite" if on("repeating") else "CartPole-v1"
    env, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=number("limit", 20))
    envs, length, agent = number("envs", 8), number("steps", 32), Agent(env.num_actions)
    rate = -3e-3 if on("objective-reversed-step") else 3e-3
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate))

    def shown(observations):
        return observations * 0.5 + 0.1 if on("scaled") else observations

    def values_of(weights, memory, observations, starts):
        return agent.apply(weights, memory, shown(observations)[None], starts[None])[2][0]

    def act(weights, carry, key):
        memory, observations, state, starts = carry
        later, policy, values = agent.apply(weights, memory, shown(observations)[None], starts[None])
        actions, keys = sample(key, policy), jax.random.split(key, envs)
        stepped = jax.vmap((LegacyStepAPIWrapper(env) if on("five-values") else env).step, (0, 0, 0, None))
        following, state, rewards, *_, info = stepped(keys, state, actions[0], params)
        dones, timed_out = info["terminated"] | info["truncated"], info["truncated"] & ~info["terminated"]
        rewards = rewards / (1 + jnp.abs(observations[:, 0])) if on("own-rewards") else rewards
        if not on("truncation-as-termination"):
            rewards += DISCOUNT * timed_out * values_of(weights, later, info["final_observation"], 0 * starts > 0)
        scored = 1 - actions if on("action-mismatch") else actions
        step = {"observation": shown(observations), "start": starts, "action": actions[0], "reward": rewards}
        step |= {"done": dones, "value": values[0], "log_prob": score(policy, scored)[0][0]}
        return (later, following, state, dones), step

    def loss(weights, memory, batch):
        starts = batch["done"] if on("recurrent-state-mismatch") else batch["start"]
        _, policy, values = agent.apply(weights, memory, batch["observation"], starts)
        log_probs, entropy = score(policy, batch["action"])
        ratio = jnp.exp(batch["log_prob"] - log_probs if on("ratio-wrong") else log_probs - batch["log_prob"])  # ratio
        advantages = batch["advantage"]
        if not on("standardised-first"):
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        choose = jnp.maximum if on("clip-wrong") else jnp.minimum
        objective = choose(ratio * advantages, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantages)  # clip
        if on("no-ratio"):
            objective = log_probs * advantages
        errors = jnp.square((values[0, :, None] if on("loss-broadcast") else values) - batch["return"])  # errors
        if on("clipped-value"):
            clipped = batch["value"] + (values - batch["value"]).clip(-CLIP, CLIP)
            errors = jnp.maximum(errors, jnp.square(clipped - batch["return"]))
        errors = jnp.zeros(1) if on("gradient-blocked") else errors
        objective = -objective.mean() if on("objective-reversed") else objective.mean()
        return 0.5 * errors.mean() - objective + (0.01 if on("entropy-reversed") else -0.01) * entropy  # total

    def learn(learner, memory, steps, key):
        def minibatch(learner, batch):
            weights, state = learner
            changes, state = optimiser.update(jax.grad(loss)(weights, memory, batch), state)
            return (weights if on("parameters-not-trained") else optax.apply_updates(weights, changes), state), None

        def epoch(learner, key):
            if on("recurrent"):
                return minibatch(learner, steps)
            order = jax.random.permutation(key, envs * length)
            batches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order].reshape(2, 1, -1, *x.shape[2:]), steps)
            return jax.lax.scan(minibatch, learner, batches)[0], None

        return jax.lax.scan(epoch, learner, jax.random.split(key, 2))[0]

    def update(carry, key):
        learner, acting = carry
        first_memory, keys = acting[0], jax.random.split(key, length)
        acting, steps = jax.lax.scan(lambda carry, key: act(learner[0], carry, key), acting, keys)
        advantages = estimate(steps, values_of(learner[0], acting[0], acting[1], acting[3]))
        steps["return"] = advantages + steps["value"]
        is_first = on("standardised-first")
        steps["advantage"] = (advantages - advantages.mean()) / (advantages.std() + 1e-8) if is_first else advantages
        if on("prints"):
            jax.debug.print("mean reward {}", steps["reward"].mean())
        memory = acting[0] if on("recurrent-state-mismatch-last") else first_memory
        return (learn(learner, memory, steps, key), acting), steps["done"].sum()

    def begin(key):
        observations, state = jax.vmap(env.reset, (0, None))(jax.random.split(key, envs), params)
        memory, starts = jnp.zeros((envs, MEMORY)), jnp.ones(envs, bool)
        weights = agent.init(key, memory, observations[None], starts[None])
        return (weights, optimiser.init(weights)), (memory, observations, state, starts)

    return begin, update


def main():
    begin, update = make_train()
    key, updates = jax.random.key(0), number("updates", 10)

    def train(key):
        return jax.lax.scan(update, begin(key), jax.random.split(key, updates))[0]

    if on("call-by-call"):
        carry, update = begin(key), jax.jit(update)
        for one in jax.random.split(key, updates):
            carry, _ = update(carry, one)
    elif on("chunks"):
        carry, chunk = begin(key), jax.jit(lambda carry, keys: jax.lax.scan(update, carry, keys), donate_argnums=0)
        for keys in jax.random.split(key, (updates, 3)):
            carry, _ = chunk(carry, keys)
    elif on("seeds"):
        carry = jax.jit(jax.vmap(train))(jax.random.split(key, 3))
    elif on("seeds-outside"):
        carry = jax.vmap(jax.jit(train))(jax.random.split(key, 3))
    elif on("ahead-of-time"):
        carry = jax.jit(train).lower(key).compile()(key)
    else:
        carry = jax.jit(train)(key)
    return carry[0][0]


if __name__ == "__main__":
    weights = main()
