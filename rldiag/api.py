"""The public functions. Each imports what it needs when called, so `import rldiag` loads no framework."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from rldiag import policy
from rldiag.checks import evaluation_curves
from rldiag.checks.engine import Engine
from rldiag.checks.targets.sampled import table_of as table_of_targets
from rldiag.evidence import archive, tidy
from rldiag.evidence.objectives import PolicyGradient
from rldiag.evidence.run import Run
from rldiag.evidence.targets import Targets
from rldiag.evidence.text import printable
from rldiag.findings import Finding, counted
from rldiag.instrument.locations import running_line
from rldiag.policy import Names
from rldiag.recording import DEFAULT_BUDGET_MB, Recording
from rldiag.report import Report
from rldiag.sources.arrays import rollout_from_arrays
from rldiag.verdicts import Verdicts

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from rldiag.comparison import Comparison
    from rldiag.eval_report import EvalReport
    from rldiag.views.stepper import Stepper


def watch(
    model: Any = None,
    eval_env: Any = None,
    *,
    budget_mb: float = DEFAULT_BUDGET_MB,
    live: bool = True,
    on_finding: Callable[[Finding], object] | None = None,
    stop_on_error: bool = False,
    players: int = 1,
) -> AbstractContextManager[Recording]:
    """Record what an SB3 model's env does, and what the model stores, logs and predicts, within a `with`.

    With no model, it audits the hand-written loop in the block, and each SB3 model that is used there.
    Evaluations are recognised by themselves; `eval_env` says outright that an env's steps are evaluation's.
    Every row of SB3's buffers is checked, and a loop's updates at widening intervals. `budget_mb` bounds what is kept
    for `step_through`.

    If `live`, a notebook shows a panel that becomes the report, and elsewhere each error and warning is written to
    stderr when it is found. `on_finding` is called with each of them, once. With `stop_on_error`, the first error
    ends the block with an AssertionError, whose `report` is the report.

    `players=2` declares self-play: two players take turns at the env's `step`, and what one wins the other loses.
    """
    if model is not None:
        _require_model(model, "model must be a Stable-Baselines3 or sb3-contrib model, such as PPO(...)")
    if not (isinstance(budget_mb, int | float) and budget_mb > 0):
        raise ValueError(f"budget_mb must be a positive number of megabytes, but it is {budget_mb!r}.")
    if eval_env is not None:
        from rldiag.sources.envs.layers import is_vector

        if not is_vector(eval_env):
            _require_env(eval_env, "eval_env")
    if not (on_finding is None or callable(on_finding)):
        raise TypeError(f"on_finding must be a function that takes a finding, but it is {_kind(on_finding)}.")
    if isinstance(players, bool) or players not in (1, 2):
        raise ValueError(f"players must be 1, or 2 for a game in which two players take turns, but it is {players!r}.")
    from rldiag.watching import Watch

    return Watch(Recording(budget_mb, players), model, eval_env, live, on_finding, stop_on_error)


def check(subject: Any, *more: str | os.PathLike[str], ignore: Names = (), require: Names = ()) -> Report:
    """Report on a recording, on an SB3 model, on an env, or on logs: a path, or what `load` returned.

    A model is run for a moment on its own env, with no update. Several paths are read as the folders of one run.
    Findings whose codes are in `ignore` are only listed. It isn't ok unless the stages in `require` were examined.
    """
    rules = policy.codes(ignore), policy.stages(require)
    return _report_on(read_logs(subject, *more) if more else _evidence_of(subject))._under(*rules)


def _report_on(evidence: Recording | Run) -> Report:
    if isinstance(evidence, Recording):
        return Report(Verdicts.of(evidence), evidence)
    from rldiag.logs.formats import LOOKED_FOR

    engine = Engine(Recording(), f"the logs in {evidence._name}" if evidence._name else "logs")
    engine.out_of_scope = "log files don't show it; use rldiag.check(model), rldiag.watch or rldiag run"
    engine.seen.update(evidence.tally())
    engine.remarks += evidence.notes
    engine.expect(f"no log was found; rldiag looked for {LOOKED_FOR}", Run)
    if len(evidence.files):
        engine.add(replace(evidence, _results={}))
    return Report(engine.outcome(), evidence)


def check_env(
    env: Any, *, actions: Any = None, steps: int | None = None, seed: int = 0, ignore: Names = (), require: Names = ()
) -> Report:
    """Run experiments on an env, a vector env, a registered id or a function that makes one. It needs no model.

    The env may be Gymnasium's, gym's or PettingZoo's, a batch of tensors, or any object with `reset` and `step`.
    A gymnax env comes alone, or in a pair with its parameters.
    One with no action space needs `actions`: their number, a list of them, a space, or a function that returns one.
    `steps` is the most calls of step. By default that is 16,000, or as many as 20 seconds allow.
    """
    _require_whole(seed=(seed, 0), **({} if steps is None else {"steps": (steps, 1)}))
    from rldiag.probes.env import subjects

    rules = policy.codes(ignore), policy.stages(require)
    return _report_on(subjects.record(env, steps and int(steps), int(seed), actions=actions))._under(*rules)


def check_eval(
    model: Any,
    eval_env: Any,
    *,
    train_env: Any = None,
    evaluate: Callable[[Any, Any], Any] | None = None,
    deterministic: bool = True,
    episodes: int = 20,
    seed: int = 0,
    max_steps: int = 10_000,
    ignore: Names = (),
    require: Names = (),
) -> "EvalReport":
    """Find out why an SB3 model scores differently on `eval_env` than in training, and measure each cause.

    `train_env` stands in for the model's own env, which a loaded model lacks. `evaluate(model, eval_env)` is your
    own evaluation code: it is run once and checked, and how it asks the policy replaces `deterministic`.
    Each condition is played for `episodes` episodes, from the same seeds, of at most `max_steps` steps.
    """
    _require_model(model, "model must be a Stable-Baselines3 or sb3-contrib model, such as PPO(...)")
    _require_whole(episodes=(episodes, 2), max_steps=(max_steps, 1), seed=(seed, 0))
    if not (evaluate is None or callable(evaluate)):
        raise TypeError(f"evaluate must be a function of a model and an env, but it is {_kind(evaluate)}.")
    _require_env(eval_env, "eval_env")
    if train_env is not None:
        _require_env(train_env, "train_env")
    from rldiag.eval_report import EvalReport
    from rldiag.probes import eval_gap

    options = {"deterministic": deterministic, "episodes": episodes, "seed": int(seed), "max_steps": max_steps}
    rules = policy.codes(ignore), policy.stages(require)
    return EvalReport(*eval_gap.measure(model, eval_env, train_env, evaluate, **options))._under(*rules)


def rehearse(model: Any, steps: int = 1024, callbacks: Any = ()) -> Recording:
    """Record a copy of an SB3 model as it learns for about `steps` steps, with the callbacks that you give to `learn`.

    The copy runs in another process, on copies of the envs, and what it writes goes to a scratch folder. Where no
    safe copy can be made, as of an env that is connected to a simulator, ValueError says why before anything runs.
    If the copy raises, dies or hangs, RuntimeError says how.
    """
    _require_model(model, "model must be a Stable-Baselines3 or sb3-contrib model, such as PPO(...)")
    _require_whole(steps=(steps, 1))
    from rldiag.probes import rehearsal

    return rehearsal.rehearse(model, int(steps), callbacks)


def compare(a: Any, b: Any) -> "Comparison":
    """What differs between two recordings, or two log folders, and the first step at which they part.

    Each is a recording, what `load` returned, a report of either, or a path.
    """
    from rldiag.comparison import Comparison

    for name, subject in {"a": a, "b": b}.items():
        if not isinstance(subject, Recording | Run | Report | str | os.PathLike | list | tuple):
            raise TypeError(f"{name} must be a recording from rldiag.watch, or logs, but it is {_kind(subject)}.")
    reports = [check(Path(subject) if isinstance(subject, str) else subject) for subject in (a, b)]
    if type(reports[0]._evidence) is not type(reports[1]._evidence):
        raise ValueError("One is a recording and the other is logs; compare two of a kind.")
    for subject, report in zip((a, b), reports, strict=True):
        if isinstance(report._evidence, Run) and report._evidence.files.empty:
            raise ValueError(f"{subject} holds no log that rldiag reads.")
    return Comparison(*reports)


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Run:
    """Read a log file, a run folder or a folder of runs into DataFrames: `scalars`, `episodes`, `evaluations`.

    Several paths are read as the folders of one run.
    """
    run = read_logs(path, *more)
    if len(run.damage):
        first = run.damage.iloc[0]
        where = printable(f"{first.file}, {first.place}: {first.problem}")
        warnings.warn(f"Left out {counted(len(run.damage), 'records')}; see run.damage. First, {where}.", stacklevel=2)
    return run


def read_logs(*given: Any) -> Run:
    paths = [path for one in given for path in (one if isinstance(one, list | tuple) and one else [one])]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a file or folder's path, but it is {_kind(path)}.")
    from rldiag.logs import folder

    return folder.load([Path(path).expanduser() for path in paths])


def check_rollout(
    *,
    rewards: Any,
    terminated: Any,
    truncated: Any,
    values: Any,
    next_values: Any,
    advantages: Any,
    gamma: float,
    gae_lambda: float,
    ignore: Names = (),
) -> Report:
    """Check the advantages of one rollout from any framework. Arrays are (T,) or (T, N), NumPy or torch.

    Row t of each describes the t-th step. `rewards`, `terminated` and `truncated` are as the env gave them.
    `values[t]` is the critic on the observation that step t acted on, and `next_values[t]` is the critic on
    the observation that it produced: at an ending that is the final one, not the next episode's first.
    """
    arrays = {
        "rewards": rewards,
        "terminated": terminated,
        "truncated": truncated,
        "values": values,
        "next_values": next_values,
        "advantages": advantages,
    }
    rollout = rollout_from_arrays(arrays, gamma, gae_lambda)
    engine = Engine(recording := Recording(), "the arrays of a rollout")
    engine.location, engine.required, engine.out_of_scope = running_line(), ("targets",), "only arrays were given"
    engine.seen.update(steps=rollout.rewards.size, terminations=int(rollout.terminated.sum()))
    engine.seen["truncations"] = int(rollout.timed_out.sum())
    engine.add(replace(rollout, location=engine.location))
    return check(recording, ignore=ignore)


def step_through(subject: Any) -> "Stepper":
    """A widget that shows, row by row, what the env did beside what was stored; or a comparison's two runs."""
    from rldiag.comparison import Comparison
    from rldiag.views.sheets import binders_of
    from rldiag.views.stepper import Stepper

    if isinstance(subject, Comparison):
        if not (binders := subject._binders()):
            raise ValueError(
                "Only two recordings that hold their steps can be stepped through; for logs, call comparison.plot()."
            )
        return Stepper(binders)
    report = subject if isinstance(subject, Report) else _report_on(_evidence_of(subject))
    return Stepper(binders_of(report._evidence, report._verdicts.outcomes))


def to_dataframe(subject: Any) -> pd.DataFrame:
    """A row for each step and env: of an SB3 buffer, of a model's buffer, or of what a recording kept.

    A recording's table has what the env did, and what was stored in the columns named `stored_*`.
    """
    owned = (getattr(subject, name, None) for name in ("rollout_buffer", "replay_buffer"))
    buffer = next((held for held in owned if held is not None), subject)
    buffers = sys.modules.get("stable_baselines3.common.buffers")
    if buffers is not None and isinstance(buffer, buffers.BaseBuffer):
        from rldiag.sources.sb3.buffer_table import table_of

        return table_of(buffer)
    evidence = _evidence_of(subject) if isinstance(subject, str | os.PathLike) else subject
    if not isinstance(evidence, Recording):
        raise TypeError(f"subject must be an SB3 buffer, a model with one or a recording, but it is {_kind(evidence)}.")
    tables = [*map(tidy.of_rollout, evidence.rollouts), *map(tidy.of_transitions, evidence.transitions)]
    tables += [table_of_targets(piece) for learner in evidence.learners for piece in learner.kept(Targets)]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def plot_episodes(subject: Any, value: str = "reward", window: int = 100) -> "Figure":
    """Every single episode of some logs, under the mean of the last `window` that a logger shows instead."""
    from rldiag.views import plots

    run = load(subject) if isinstance(subject, str | os.PathLike) else subject
    run = run._evidence if isinstance(run, Report) else run
    if not isinstance(run, Run):
        raise ValueError(f"subject must be logs: a path, what load returned or its report, but it is {_kind(run)}.")
    if run.episodes.empty:
        raise ValueError(" ".join(["subject holds no single episodes.", *run._notes_on_episodes]))
    numeric = list(run.episodes.select_dtypes("number"))
    if value not in numeric:
        raise ValueError(f"value must be one of {numeric}, but it is {value!r}.")
    if not (isinstance(window, int) and window > 0):
        raise ValueError(f"window must be a positive number of episodes, but it is {window!r}.")
    return plots.episodes(run.episodes, value, window)


def plot_steps(subject: Any) -> "Figure":
    """A line from the step at which each evaluation ran to the step at which it was logged."""
    from rldiag.views import plots

    evidence = _evidence_of(subject)
    evaluations = (
        evidence.evaluations
        if isinstance(evidence, Recording)
        else evaluation_curves.traced(replace(evidence, _results={}))[0]
    )
    if not evaluations:
        raise ValueError("subject holds no evaluation that can be set against a log; rldiag.check says why.")
    return plots.evaluation_timeline(evaluations)


def plot_loss(subject: Any) -> "Figure":
    """The policy's objective against the probability ratio, for a good action and a bad one, over the right one."""
    from rldiag.views import surrogates

    is_recorded = isinstance(subject, Report | Recording | str | os.PathLike) and not _is_env_id(subject)
    evidence = _evidence_of(subject) if is_recorded else None
    if not isinstance(evidence, Recording):
        raise TypeError("subject must be a recording from rldiag.watch, its report, or the path of a saved one.")
    outcomes = sorted(evidence.outcomes().items(), key=lambda pair: not pair[1].codes)
    readings = [reading for learner, _ in outcomes for reading in learner.kept(PolicyGradient)]
    if not readings:
        raise ValueError(
            "subject holds no loss that weights log-probabilities by advantages, as PPO's and A2C's do. "
            "report.algorithm has the equations that were read."
        )
    return surrogates.surrogate(readings[0])


def plot_health(subject: Any) -> "Figure":
    """A watched run's measurements against its env steps: returns, entropy, KL and the rest of `report.health`."""
    from rldiag.views import health

    is_recorded = isinstance(subject, Report | Recording | str | os.PathLike) and not _is_env_id(subject)
    evidence = _evidence_of(subject) if is_recorded else None
    if not isinstance(evidence, Recording):
        raise TypeError("subject must be a recording from rldiag.watch, its report, or the path of a saved one.")
    report = subject if isinstance(subject, Report) else _report_on(evidence)
    if report.health.empty:
        raise ValueError("subject holds no measurement: no episode ended and no update ran while rldiag watched.")
    return health.figure(report.health, report.standouts, captioned=True)


def _evidence_of(subject: Any) -> Recording | Run:
    if isinstance(subject, Report):
        return subject._evidence
    if isinstance(subject, Recording | Run):
        return subject
    if isinstance(subject, str | os.PathLike) and not _is_env_id(subject):
        path = Path(subject).expanduser()
        return Recording.open(path) if archive.is_archive(path) else read_logs(path)
    if isinstance(subject, list | tuple) and subject and isinstance(subject[0], str | os.PathLike):
        return read_logs(subject)
    from rldiag.probes.env import subjects

    if isinstance(subject, str) or subjects.is_env(subject) or subjects.is_factory(subject):
        return subjects.record(subject, None, 0)
    _require_model(subject, "subject must be a recording from rldiag.watch, an SB3 model, an env or a path")
    from rldiag.probes import dry_run

    return dry_run.record(subject)


def _is_env_id(subject: Any) -> bool:
    """A file of that name goes first."""
    if not isinstance(subject, str) or os.path.lexists(os.path.expanduser(subject)):
        return False
    from gymnasium import registry

    return subject in registry


def _require_whole(**arguments: tuple[Any, int]) -> None:
    """Each with the least that it may be."""
    for name, (value, least) in arguments.items():
        if not (isinstance(value, Integral) and int(value) >= least):
            raise ValueError(f"{name} must be a whole number from {least} up, but it is {value!r}.")


def _require_model(model: Any, expected: str) -> None:
    # No model can exist unless SB3 is loaded, so refusing one needn't load it.
    base = sys.modules.get("stable_baselines3.common.base_class")
    if base is None or not isinstance(model, base.BaseAlgorithm):
        raise TypeError(f"{expected}, but it is {_kind(model)}.")


def _require_env(env: Any, name: str) -> None:
    from gymnasium import Env

    from rldiag.sources.envs.layers import sb3

    if not isinstance(env, (Env, *sb3("vec_env.VecEnv"))):
        raise TypeError(f"{name} must be a Gymnasium env or an SB3 VecEnv, but it is {_kind(env)}.")


def _kind(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"of type {type(value).__name__}"
