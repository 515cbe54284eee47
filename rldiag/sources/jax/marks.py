"""Label the weights, losses, gradients and gymnax steps in whatever JAX traces.

A mark is a primitive that returns its arguments. It is lowered to nothing, so XLA compiles the same program.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from rldiag.evidence.arrays import Array
from rldiag.instrument.hooks import Gate, Hooks

Kind = Literal["weights", "loss", "gradients", "step", "reset"]
MARK, ENV_SCOPE = "rldiag_mark", "rldiag_env"
# The operands of a step's mark. The parts of the observation follow, and then those of the final observation.
STEP_FIELDS = ("actions", "rewards", "terminated", "truncated", "time_before", "time_after", "time_limit")
NO_LIMIT = 2**30


class Mapped(NamedTuple):
    """One `vmap` around a mark."""

    size: int
    axes: tuple[int | None, ...]  # of each operand; None if it is the same throughout


class EnvLabel(NamedTuple):
    """What a gymnax env's marks say of it."""

    name: str
    parts: tuple[str, ...]  # of its observation; ("",) for one array


def _batched(axis: Any, operands: Any, axes: Any, *, vmaps: tuple[Mapped, ...], **params: Any) -> tuple[Any, Any]:
    if any(one is not None for one in axes):  # Otherwise nothing of it varies along this axis.
        vmaps = (Mapped(axis.size, tuple(axes)), *vmaps)
    return mark_p.bind(*operands, vmaps=vmaps, **params), axes


@cache
def _compiled_mark(**params: Any) -> Callable[..., Any]:
    """Outside jit, a mark is a compiled call of its own, so that it is seen as any other is."""
    return jax.jit(partial(mark_p.bind, **params))


def _run_mark(*operands: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _compiled_mark(**params)(*operands)


mark_p = Primitive(MARK)
mark_p.multiple_results = True
mark_p.def_impl(_run_mark)
mark_p.def_abstract_eval(lambda *operands, **_: operands)
mlir.register_lowering(mark_p, lambda _, *operands, **__: operands)
ad.primitive_jvps[mark_p] = lambda primals, tangents, **params: (mark_p.bind(*primals, **params), tangents)
batching.fancy_primitive_batchers[mark_p] = _batched


def _marked(kind: Kind, operands: Sequence[Any], label: EnvLabel | None = None) -> list[Any]:
    return mark_p.bind(*operands, kind=kind, label=label, vmaps=())


def _marked_tree(kind: Kind, tree: Any) -> Any:
    """Pass a pytree's float arrays through one mark, and return the pytree."""
    leaves, structure = jax.tree.flatten(tree)
    places = [place for place, leaf in enumerate(leaves) if _holds_floats(leaf)]
    for place, leaf in zip(places, _marked(kind, [leaves[at] for at in places]) if places else (), strict=True):
        leaves[place] = leaf
    return jax.tree.unflatten(structure, leaves)


def _holds_floats(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def mapped_first(value: Array, operand: int, vmaps: Sequence[Mapped]) -> Array:
    """A mark's operand with an axis for each `vmap` in front, the outermost first."""
    for depth, (size, axes) in enumerate(vmaps):
        if (axis := axes[operand]) is None:
            value = np.broadcast_to(np.expand_dims(value, depth), (*value.shape[:depth], size, *value.shape[depth:]))
        else:
            value = np.moveaxis(value, depth + axis, depth)
    return value


def marked_vjp(vjp: Callable[..., Any], function: Any, *weights: Any, **options: Any) -> Any:
    """Stands for `vjp` where `jax.grad` and `jax.value_and_grad` call it, as Flax's and Equinox's own do in turn."""
    loss, backward, *auxiliary = vjp(function, *_marked_tree("weights", weights), **options)
    return _marked_tree("loss", loss), lambda one: _marked_tree("gradients", backward(one)), *auxiliary


class GymnaxMarks:
    """Marks what every gymnax env's `step` and `reset` return, below any wrapper, while one thread traces them."""

    def __init__(self, thread: int) -> None:
        base = sys.modules["gymnax"].environments.environment.Environment
        self._hooks, self._gate = Hooks(thread), Gate()
        self._hooks.on_family(base, "step", self._step, self._gate, and_later=True)
        self._hooks.on_family(base, "reset", self._reset, self._gate, and_later=True)

    def close(self) -> None:
        self._hooks.remove()

    def _reset(self, env: Any, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(ENV_SCOPE):
            result = self._gate.call(reset, args, kwargs)
        if not (isinstance(result, tuple) and len(result) == 2):
            return result
        parts, structure = jax.tree.flatten(result[0])
        # The key shows how many envs are reset, even if all begin alike.
        keys = jax.tree.leaves(args[:1] or kwargs.get("key"))
        marked = _marked("reset", [*parts, *keys], _label_of(env, result[0]))
        return jax.tree.unflatten(structure, marked[: len(parts)]), result[1]

    def _step(self, env: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(ENV_SCOPE):
            result = self._gate.call(step, args, kwargs)
            given = dict(zip(("key", "state", "action", "params"), args, strict=False)) | kwargs
            if (facts := facts_of_step(env, result, given)) is None:
                return result
        (observation, state, *outcome, info), (fields, final) = result, facts
        parts, structure = jax.tree.flatten(observation)
        marked = _marked("step", [*fields, *parts, *jax.tree.leaves(final)], _label_of(env, observation))
        observations = marked[len(STEP_FIELDS) :]
        if len(result) == 6:
            info = {**info, "final_observation": jax.tree.unflatten(structure, observations[len(parts) :])}
        return jax.tree.unflatten(structure, observations[: len(parts)]), state, *outcome, info


def facts_of_step(env: Any, result: Any, given: dict[str, Any]) -> tuple[list[Any], Any] | None:
    """A step's STEP_FIELDS, and its observation before any reset; None if the env has an interface of its own."""
    params = env.default_params if given.get("params") is None else given["params"]
    state, action, limit = given.get("state"), given.get("action"), getattr(params, "max_steps_in_episode", None)
    if limit is None or not hasattr(state, "time") or not isinstance(result, tuple) or len(result) not in (5, 6):
        return None
    if len(result) == 6 and "final_observation" in result[5]:
        terminated, truncated, final = result[3], result[4], result[5]["final_observation"]
    elif len(result) == 5 and hasattr(params, "replace"):
        # Before gymnax 1, there is one flag. The same step with no time limit tells the two endings apart.
        key, unlimited = jax.random.split(given["key"])[0], params.replace(max_steps_in_episode=NO_LIMIT)
        final, _, _, terminated, _ = env.step_env(key, state, action, unlimited)
        terminated, truncated = terminated & result[3], result[3] & jnp.logical_not(terminated)
    else:
        return None
    if len(jax.tree.leaves(final)) != len(jax.tree.leaves(result[0])):
        return None
    fields = jax.tree.leaves(action)[0], result[2], terminated, truncated, state.time, result[1].time, limit  # type: ignore[union-attr]
    return list(map(jnp.asarray, fields)), final


def _label_of(env: Any, observation: Any) -> EnvLabel:
    paths = [
        jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(observation)
    ]
    return EnvLabel(str(getattr(env, "name", type(env).__name__)), tuple(paths))
