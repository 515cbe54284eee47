"""Tell which kind of env an object is; or, of one that isn't served, say what it is."""

import inspect
from collections.abc import Iterable, Mapping
from numbers import Integral
from types import ModuleType
from typing import Any

import gymnasium as gym

from rldiag.probes.env.interface import Refusal
from rldiag.sources.envs.batch_results import is_tensor
from rldiag.sources.envs.layers import is_vector, layers_of, own, sb3
from rldiag.sources.envs.old_gym import old_gym

SERVED = (
    "an env of Gymnasium's, gym's, PettingZoo's or gymnax's, a vector env, a batch of tensors, any object with reset() "
    "and step(action), a registered id, or a class or function that makes one"
)
WRAP = "Wrap it in a class whose reset() returns an observation, and whose step(action) returns (obs, reward, done)"
SHIMMY = "The package shimmy converts it"
FOR_LEARNERS = "rldiag.watch and rldiag run check the training that uses it"
# By the package of a base class, and that class's name: what such an object is, and what to do with it.
UNSERVED = {
    ("dm_env", "Environment"): ("a dm_env environment, which returns TimeSteps", WRAP),
    ("brax", "Env"): ("a Brax env, whose state is passed from call to call in JAX", WRAP),
    ("jumanji", "Environment"): ("a Jumanji env, whose state is passed from call to call in JAX", WRAP),
    ("torchrl", "EnvBase"): ("a TorchRL env, whose step takes a TensorDict", "Pass the env that it wraps, if any"),
    ("tf_agents", "PyEnvironment"): ("a TF-Agents environment, which returns TimeSteps", WRAP),
    ("open_spiel", "Environment"): ("an OpenSpiel environment, which returns TimeSteps", SHIMMY),
    ("ray", "MultiAgentEnv"): ("a MultiAgentEnv of RLlib's", "Wrap it as a ParallelEnv of PettingZoo's"),
    ("torch", "Optimizer"): ("an optimiser", FOR_LEARNERS),
    ("torch", "LRScheduler"): ("a learning-rate scheduler", FOR_LEARNERS),
    ("stable_baselines3", "BaseAlgorithm"): ("a Stable-Baselines3 model", "Pass model.get_env(), or use rldiag.check"),
    ("gymnasium", "Space"): ("a space", "Pass the env that has it"),
    ("gym", "Space"): ("a space", "Pass the env that has it"),
}
STARTS = ("reset", "get_observations")  # An env for rsl_rl needs no reset.
SIZES = ("num_envs", "n_envs")
INNER = ("env", "_env", "aec_env", "venv")  # where a wrapper keeps its env


def has_env_methods(subject: Any) -> bool:
    """Whether an object or a class has `step`, and a way to begin."""
    return _has(subject, "step") and any(_has(subject, name) for name in STARTS)


def _has(subject: Any, method: str) -> bool:
    return callable(getattr(subject, method, None))


def inherits(subject: Any, package: str, *names: str) -> bool:
    """Whether an object or a class inherits from one of a package's classes, without importing the package."""
    bases = (subject if isinstance(subject, type) else type(subject)).__mro__
    return any(base.__name__ in names and str(base.__module__).partition(".")[0] == package for base in bases)


def gymnax_core(subject: Any) -> Any:
    """The gymnax env inside any wrappers, or in the pair that `gymnax.make` returns; None if there is none."""
    layer = subject[0] if isinstance(subject, tuple) and len(subject) == 2 else subject
    while layer is not None and not inherits(layer, "gymnax", "Environment"):
        takes_state = has_env_methods(layer) and len(required(layer.step)) > 1
        layer = first_attribute([layer], *INNER) if takes_state else None
    return layer


def refuse_unserved(subject: Any) -> None:
    """Raise a Refusal that names an object or a class, if it is known to be no env that can be driven."""
    if (found := _what_else(subject)) is not None:
        name = subject.__name__ if isinstance(subject, type | ModuleType) else type(subject).__name__
        raise Refusal(f"{name} is {found[0]}, so its experiments as an env can't be run. {found[1]}.")


def _what_else(subject: Any) -> tuple[str, str] | None:
    if isinstance(subject, ModuleType):
        makers = [name for name in ("env", "parallel_env", "make_env", "make") if _has(subject, name)]
        return (
            "a Python module",
            f"Pass the class or function in it that makes the env{f': {makers[0]}' if makers else ''}",
        )
    if gymnax_core(subject) is not None:
        return None
    for (package, name), words in UNSERVED.items():
        if inherits(subject, package, name):
            return words
    if inherits(subject, "torch", "Module") and not has_env_methods(subject):
        return "a torch module", FOR_LEARNERS
    if isinstance(subject, type | gym.Env) or not _has(subject, "step"):
        return None
    if not has_env_methods(subject):
        return "an object with step but no reset", f"check_env takes {SERVED}"
    needed = required(subject.step)
    if len(needed) > 1:
        return f"an object whose step takes ({', '.join(needed)}), and not just an action", WRAP
    if not can_take(subject.step, "action"):
        return "an object whose step takes no action, as a scheduler's does", f"check_env takes {SERVED}"
    if _has(subject, "reset") and (needed := required(subject.reset)) and needed != ["seed"]:
        return f"an object whose reset needs ({', '.join(needed)})", WRAP
    return None


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """None are known of a function in native code."""
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def required(function: Any) -> list[str]:
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [name for name, one in parameters(function).items() if one.default is one.empty and one.kind not in variable]


def can_take(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # It is in native code, and may.
        pass
    return True


def stack_of(env: Any) -> list[Any]:
    """An env's layers, the outermost first, whichever library each belongs to, if any."""
    layers = [env]
    while (inner := _inside(layers[-1])) is not None and all(inner is not layer for layer in layers):
        layers.append(inner)
    return layers


def _inside(layer: Any) -> Any:
    if len(known := layers_of(layer)) > 1:
        return known[1]
    libraries = [held for held in getattr(layer, "__dict__", {}).values() if _is_a_librarys(held)]
    if len(libraries) == 1:
        return libraries[0]
    if _is_a_librarys(layer):  # What such an env calls `env` is its simulator.
        return None
    named = (own(layer, name) for name in INNER)
    return next((held for held in named if has_env_methods(held) and _what_else(held) is None), None)


def _is_a_librarys(value: Any) -> bool:
    is_pettingzoos = inherits(type(value), "pettingzoo", "AECEnv", "ParallelEnv")
    return is_pettingzoos or is_vector(value) or isinstance(value, (gym.Env, *old_gym("Env")))


def first_attribute(layers: Iterable[Any], *names: str) -> Any:
    """The first of these attributes on the outermost layer that has one, or None."""
    held = (own(layer, name) for layer in layers for name in names)
    return next((value for value in held if value is not None), None)


def has_agents(env: Any) -> bool:
    """Whether it follows PettingZoo's API, in which each agent's space is asked for by name."""
    if inherits(env, "pettingzoo", "AECEnv", "ParallelEnv"):
        return True
    is_by_agent = inspect.ismethod(own(env, "action_space")) or isinstance(own(env, "action_spaces"), Mapping)
    return is_by_agent and first_attribute([env], "possible_agents", "agents") is not None


def batch_size(env: Any) -> int:
    """The number of envs that it steps at once; 0 for a plain env, and for a vector env that `Driver` can step."""
    layers = stack_of(env)
    size, core = first_attribute(layers, *SIZES), layers_of(env)[-1]
    if not isinstance(size, Integral) or isinstance(env, sb3("vec_env.VecEnv")):
        return 0
    has_tensors = first_attribute(layers, "device") is not None or any(
        is_tensor(held) for layer in layers for held in getattr(layer, "__dict__", {}).values()
    )
    if isinstance(core, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        return 0
    if isinstance(core, gym.vector.VectorEnv):
        return int(size) if has_tensors else 0
    # A plain env may only note how many of it there are, or take one env out of a batch.
    shape = getattr(own(env, "action_space"), "shape", None)
    if isinstance(env, (gym.Env, *old_gym("Env"))) and not is_vector(core) and shape is not None:
        has_batch_axis = shape[:1] == (size,) and (len(shape) > 1 or size != 1)
        says_so = own(env, "single_action_space") is not None or (has_tensors and size != 1)
        return int(size) if has_batch_axis or says_so else 0
    return int(size) if has_tensors or size != 1 or is_vector(core) else 0
