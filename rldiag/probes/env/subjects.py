"""Turn whatever the user names into an env, and run the experiments that suit it."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium as gym

from rldiag.checks.engine import Engine
from rldiag.evidence import env as of_steps
from rldiag.evidence import experiments
from rldiag.evidence.episodes import Cast
from rldiag.instrument.locations import is_users_class, line_raising
from rldiag.probes.env import agents, batches, interface, kinds, mirrors, spaces, vectors
from rldiag.probes.env.budget import Budget
from rldiag.probes.env.making import Maker
from rldiag.probes.env.plain import RAISED, Harvest, Probe
from rldiag.probes.env.progress import Activity, Progress
from rldiag.probes.env.stand_ins import StandIn
from rldiag.recording import Recording
from rldiag.sources.envs import generators
from rldiag.sources.envs.layers import is_vector, layers_of, local_envs, name_of
from rldiag.sources.envs.old_gym import old_gym

ALONE = "this check needs a second env; pass an id, a function that makes the env, or a vector env"
ONLY_THE_ENV = "check_env looks only at the env; rldiag.check(model), rldiag.watch and rldiag run look at a learner"
SHORT = "The budget allowed only {:,} steps, so a fault that is rare or late may have been missed; steps= sets it"
CLOSED_TWICE = "After a second env had closed well, the first one's close raised {!r}: they may share one simulator"
EXPLORED_STEPS = 64  # Evidence that hasn't come by then never would.
Form = Callable[[Any], Any]  # Makes of an env one that the experiments can drive.
COMPARED = (experiments.AfterOtherEpisodes, experiments.Reseeding, experiments.OtherActions, experiments.Neighbours)
OF_GYMNAX = (experiments.KeyUse, experiments.ParameterUse)
KINDS = (
    *COMPARED,
    *(experiments.Failure, experiments.Signals, experiments.Reuse, experiments.EpisodeStart, experiments.EnvFiniteness),
    *(
        of_steps.SpaceMembership,
        of_steps.EnvEpisode,
        of_steps.FirstActions,
        of_steps.Inputs,
        of_steps.FinalHandover,
        Cast,
    ),
)


def is_env(subject: Any) -> bool:
    """Also one that isn't served, which is to be told so."""
    if isinstance(subject, type):
        return False
    return is_vector(subject) or kinds.has_env_methods(subject) or kinds.gymnax_core(subject) is not None


def is_factory(subject: Any) -> bool:
    """An env's class, or a function that needs no argument."""
    if isinstance(subject, type):
        return kinds.has_env_methods(subject)
    if not (inspect.isfunction(subject) or isinstance(subject, partial)):
        return False
    parameters = inspect.signature(subject).parameters.values()
    return all(one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters)


def record(
    subject: Any,
    steps: int | None,
    seed: int,
    progress: Progress | None = None,
    why_alone: str = "",
    actions: Any = None,
) -> Recording:
    """Run the experiments on an env, or on one that `subject` makes, which is then closed.

    Each call on the env is noted in `progress`. With `why_alone`, no second env is made, for that reason.
    `actions` takes the place of the env's action space.
    """
    spaces.require_actions(actions)
    kinds.refuse_unserved(subject)
    progress, recording = progress or Progress(), Recording()
    with generators.global_states_kept():
        maker = None if is_env(subject) else Maker(subject, seed, progress)
        env = subject if maker is None else maker.first()
        second = experiments.Neighbours(reason=why_alone or ALONE) if maker is None or why_alone else maker.second
        harvest, is_gymnaxs = None, kinds.gymnax_core(env) is not None
        if is_gymnaxs:
            second = experiments.Neighbours(
                reason="a gymnax env keeps no state that another could share", applies=False
            )
        try:
            feed = _new_feed(recording, "")
            probe = partial(_probe, second=second, steps=steps, seed=seed, progress=progress, feed=feed)
            env, harvest = _probe_in_its_form(env, actions, probe)
            feed.subject = f"the env {_in_words(env)}"
            if is_gymnaxs and harvest is not None and not harvest.has_failed:
                with feed.guarded("tracing the env", *OF_GYMNAX):
                    harvest.evidence += env.arguments_used()
        finally:
            has_failed = harvest is None or harvest.has_failed
            closing_error = None if maker is None else maker.close(has_failed)
        if harvest is not None:
            if maker is not None and closing_error is not None and not has_failed:
                if maker.second_closed_well:
                    harvest.remarks.append(CLOSED_TWICE.format(closing_error))
                else:
                    harvest.evidence.append(_failure(closing_error, progress))
            if why_alone:  # The reader may have seen it crash or hang.
                harvest.remarks.append(f"The env was checked alone, since {why_alone}")
            progress.begin(Activity.NOTHING)
            _hand_on(harvest, feed, env if isinstance(env, StandIn) else None)
    return recording


def failed(name: str, failure: experiments.Failure) -> Recording:
    """The recording of an env of which nothing is known but this failure."""
    feed = _new_feed(recording := Recording(), name)
    _hand_on(
        Harvest([failure], steps=failure.steps, stopped="the env's process ended before this could be checked"), feed
    )
    return recording


def unexamined(name: str, reason: str) -> Recording:
    """The recording of an env that gave no evidence."""
    _new_feed(recording := Recording(), name).expect(reason, *KINDS)
    return recording


def _new_feed(recording: Recording, name: str) -> Engine:
    feed = Engine(recording, f"the env {name}")
    feed.out_of_scope, feed.required = ONLY_THE_ENV, ("env",)
    feed.expect("rldiag crashed before it got there", *KINDS)
    feed.expect("only a gymnax env is given a key and parameters", *OF_GYMNAX, applies=False)
    return feed


def _drivable(env: Any, actions: Any) -> Any:
    """The env itself if it is Gymnasium's or a vector env; or else a stand-in that is."""
    kinds.refuse_unserved(env)
    if not is_env(env):
        raise interface.Refusal(f"env must be {kinds.SERVED}, but it is of type {type(env).__name__}.")
    if kinds.gymnax_core(env) is not None:
        from rldiag.probes.env import gymnax

        if actions is not None:
            raise ValueError("actions is for an env with no action space, and a gymnax env declares its own.")
        return gymnax.stand_in_for(env)
    if size := kinds.batch_size(env):
        return batches.stand_in_for(env, size, actions)
    has_agents = kinds.has_agents(env)
    if actions is not None and (has_agents or is_vector(env)):
        raise ValueError(f"actions is for one env or a batch of tensors: {name_of(env)} acts by its own spaces.")
    if has_agents:
        return agents.stand_in_for(env)
    if not (isinstance(env, gym.Env) or is_vector(env)):
        return mirrors.mirror_of(env, actions)
    for layer in (layer for inner in local_envs(env)[:1] for layer in layers_of(inner)):
        interface.refuse_old_layer(layer)
    if actions is not None:
        return mirrors.mirror_of(env, actions)
    if not is_vector(env) and not all(map(_has_gymnasiums_spaces, (env, layers_of(env)[-1]))):
        raise interface.Refusal(
            f"{name_of(env)} must set observation_space and action_space to Gymnasium's spaces, or be given actions=."
        )
    return env


def _has_gymnasiums_spaces(env: Any) -> bool:
    return all(isinstance(getattr(env, name, None), gym.Space) for name in ("observation_space", "action_space"))


@contextmanager
def _second(make: Callable[[], AbstractContextManager[Any]], form: Form) -> Iterator[Any]:
    with make() as other:
        yield form(other)


def _probe_in_its_form(
    env: Any, actions: Any, probe: Callable[[Any, Form], Harvest | None]
) -> tuple[Any, Harvest | None]:
    """Return what was driven, and its harvest.

    Only its first step may show that an env is a batch, or that it wants tensors. Then it is tried in that form.
    """
    form: Form = partial(_drivable, actions=actions)
    try:
        harvest = probe(driven := form(env), form)
    except interface.StepsABatch as found:
        form = partial(batches.stand_in_for, size=found.size, actions=actions)
        return (driven := form(env)), probe(driven, form)
    is_one = not (is_vector(driven) or isinstance(driven, batches.BatchLane | agents.AgentsStandIn))
    if not is_one or harvest is None or harvest.unstepped is None:
        return driven, harvest
    shape, device = harvest.unstepped
    forms: list[Form] = [] if device is None else [partial(mirrors.mirror_of, actions=actions, tensors_on=device)]
    if len(shape) > 1 and (device is not None or not isinstance(env, gym.Env)):
        forms.append(partial(batches.stand_in_for, size=shape[0], actions=actions))
    for form in forms:
        with suppress(interface.Refusal):
            again = probe(other := form(env), form)
            if again is None or again.steps > 1:
                return other, again
    return driven, harvest


def _in_words(env: Any) -> str:
    if isinstance(env, agents.AgentsStandIn):  # PettingZoo's own classes are all called raw_env.
        core = env.holders[-1]
        name = None if is_users_class(type(core)) else getattr(core, "metadata", {}).get("name")
        return str(name or type(core).__name__)
    if isinstance(env, mirrors.LayerMirror) and isinstance(env.holders[-1], old_gym("Env")):
        return f"{name_of(env.holders[-1])}, of the package gym"  # Gymnasium may have dropped that id.
    if isinstance(env, StandIn):
        return name_of(env.holders[-1]) + (f", a batch of {env.size:,}" if isinstance(env, batches.BatchLane) else "")
    return name_of(next(iter(local_envs(env)), env)) + (f", in a vector of {env.num_envs}" if is_vector(env) else "")


def _probe(
    env: Any, form: Form, second: Any, steps: int | None, seed: int, progress: Progress, feed: Engine
) -> Harvest | None:
    """Returns None if rldiag itself crashed, which goes into `feed`. `second` lends an env, or says why not."""
    second = partial(_second, second, form) if callable(second) else second
    try:
        if is_vector(env):
            return vectors.probe(env, steps, seed, progress)
        with closing(Budget(steps, progress)) as budget:
            return Probe(env, budget, seed, second).run()
    except interface.Refusal:
        raise
    except SystemExit as stop:  # From a property, say: those of reset and step are caught where they are called.
        return Harvest([_failure(stop, progress)], steps=progress.call.steps, stopped=RAISED)
    except Exception as error:
        feed.crashed("driving the env", error, *KINDS)
        return None


def _failure(error: BaseException, progress: Progress) -> experiments.Failure:
    text = traceback.format_exception_only(error)[-1].strip()
    return experiments.Failure(0, text, call=str(progress.call), location=line_raising(error))


def _explain_absences(stand_in: StandIn, feed: Engine) -> None:
    if stand_in.why_unkept:
        feed.expect(stand_in.why_unkept, experiments.Reuse, applies=False)
    if type(stand_in.observation_space) is gym.Space:
        feed.expect("the env declares no space for what it returns", of_steps.SpaceMembership, applies=False)
        feed.expect("the env's observations aren't cast to a space's dtype", Cast, applies=False)
    if type(stand_in.action_space) is gym.Space:
        feed.expect("no wrapper changes actions that are declared to have bounds", of_steps.FirstActions, applies=False)


def _hand_on(harvest: Harvest, feed: Engine, stand_in: StandIn | None = None) -> None:
    feed.expect(harvest.stopped or "too few steps were taken", *KINDS)
    if any(isinstance(item, experiments.Signals) and item.steps >= EXPLORED_STEPS for item in harvest.evidence):
        feed.expect("the actions aren't continuous and bounded", of_steps.FirstActions, applies=False)
        feed.expect("no part of the observation is a Box", of_steps.Inputs, applies=False)
        feed.expect("no part of the observation is an array", Cast, of_steps.SpaceMembership, applies=False)
        feed.expect("the vector env copies each observation", experiments.Reuse, applies=False)
        if stand_in is not None:
            _explain_absences(stand_in, feed)
    feed.expect(
        "no episode ended under a vector wrapper that changes observations", of_steps.FinalHandover, applies=False
    )
    feed.seen["steps"] = harvest.steps
    feed.remarks += harvest.remarks + [SHORT.format(harvest.steps)] * harvest.is_short
    for item in harvest.evidence:
        feed.crashed("recording the vector env", item, Cast) if isinstance(item, Exception) else feed.add(item)
    # An env that is only known not to raise hasn't been checked.
    if harvest.stopped and not any(isinstance(item, COMPARED) and item.trials for item in harvest.evidence):
        feed.disclaimed |= (
            {} if any(getattr(item, "error", "") for item in harvest.evidence) else {"env": harvest.stopped}
        )
