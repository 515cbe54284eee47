"""Does a schedule go on where it was, and does a changed setting reach what runs?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from rldiag.checks import log_curves
from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.arrays import brief, brief_pair
from rldiag.evidence.resuming import Interval, Overshoot, ResumedSchedule, Setting, ShadowedAttribute
from rldiag.evidence.run import Run
from rldiag.evidence.updates import OptimiserStep
from rldiag.findings import Fault

SCHEDULE_RESTARTS = Fault(
    "schedule-restarts",
    "warning",
    "resumed schedules",
    harm="A policy that had settled is shaken up again, and the run isn't the one that its settings describe.",
    fix="plan the whole run in one call of learn, and resume it with learn(total - model.num_timesteps, "
    "reset_num_timesteps=False); to do something in between, use a callback",
    unless="you restart it on purpose, for a new task",
    notebook="12_resuming",
)
SETTING_IGNORED = Fault(
    "setting-ignored",
    "warning",
    "settings",
    harm="The attribute shows the new value, so the experiment seems to have used it, and it never did.",
    fix="pass the value where the object is built: to the constructor, to load(path, name=value), or to the env itself",
    unless="",
    notebook="12_resuming",
    within="in",
)
FREQUENCY_UNITS = Fault(
    "frequency-units",
    "note",
    "callbacks with an interval",
    harm="Evaluations and checkpoints come that many times less often than the number suggests, or never.",
    fix="divide the interval by the number of envs: max(interval // n_envs, 1)",
    unless="you have divided it already",
    notebook="12_resuming",
    within="in",
)
LEARNING_RATE_NEGATIVE = Fault(
    "learning-rate-negative",
    "warning",
    "optimiser steps",
    harm="The last update climbs the loss, and that is the model that you save.",
    fix="clamp the schedule: lambda progress_remaining: max(progress_remaining, 0) * initial_rate",
    unless="",
    notebook="07_silent_today",
)
SAW_TOOTH = replace(SCHEDULE_RESTARTS, unit="curves of a rate", within="in")
LEAST_JUMP = 0.05  # of the highest rate
LOOP_FIX = (
    "save the scheduler's state_dict, or the count that the rate is worked out from, and load it with the optimiser's"
)
SETTERS = {
    "learning_rate": "set model.lr_schedule = lambda progress: rate as well, or pass learning_rate= to load",
    "lr": "SB3 sets the optimiser's rate before each update, so set model.lr_schedule = lambda progress: rate",
}
ON_A_WRAPPER = (
    "set it on the env or wrapper that uses it: env.unwrapped.{0} = value, or on Gymnasium 1 "
    "set_wrapper_attr({0!r}, value), which a VecEnv reaches with env_method('set_wrapper_attr', {0!r}, value)"
)


@check("update", ResumedSchedule, [SCHEDULE_RESTARTS])
def examine_turn(turn: ResumedSchedule, ledger: Ledger) -> None:
    """Report a rate that jumps back when training is resumed, or that is always at its schedule's end."""
    fault = replace(SCHEDULE_RESTARTS, fix=LOOP_FIX) if turn.of_a_loop else SCHEDULE_RESTARTS
    ledger.examined(fault, 1)
    nearer = abs(turn.before - turn.initial) - abs(turn.after - turn.initial)
    before, after = brief_pair(turn.before, turn.after)
    if turn.is_stuck:
        summary = (
            f"each call of learn runs a schedule of its own, so the {turn.name} is always at its final value, {after},"
        )
    elif nearer > LEAST_JUMP * max(abs(turn.initial), abs(turn.before)):
        summary = f"the {turn.name} jumps back from {before} to {after} when training resumes,"
    else:
        return
    details = {"first at": f"env step {turn.step:,}", "schedule": f"began at {brief(turn.initial)}"}
    row = {"step": turn.step, "rate": turn.name, "before": turn.before, "after": turn.after}
    ledger.found(fault, Sighting(summary, 1, details, pd.DataFrame([row])))


@check("logging", Run, {SAW_TOOTH: "no decaying learning or exploration rate was logged"})
def examine_rate_curves(run: Run, ledger: Ledger) -> None:
    """Report logged rates that jump back up where training was resumed."""
    for name, curves in run._curves.items():
        resumed = log_curves.resumed_at(run, name)
        for curve in (curve for tag, curve in curves.items() if log_curves.SCHEDULED.search(tag)):
            steps, rates = curve.steps, curve.values
            ledger.examined(SAW_TOOTH, (np.diff(rates) < 0).any())
            if restarts := log_curves.restarts_of(curve, resumed, LEAST_JUMP):
                at, places = restarts[0], np.array(restarts)
                step = log_curves.step_in_words(steps[at])
                details = {"first at": f"{step} of {name}, from {brief(rates[at - 1])} to {brief(rates[at])}"}
                columns = {"step": steps[places], "before": rates[places - 1], "after": rates[places]}
                evidence = pd.DataFrame({"run": name, "tag": curve.tag, **columns}).astype({"step": "Int64"})
                summary = f"{curve.tag} jumps back up where training was resumed"
                ledger.found(SAW_TOOTH, Sighting(summary, 1, details, evidence))


@check("update", Setting, [SETTING_IGNORED])
def examine_setting(setting: Setting, ledger: Ledger) -> None:
    """Report a model's setting that was changed after what uses it was built."""
    fix = SETTERS.get(setting.name, f"pass {setting.name}= to the constructor or to load, which build {setting.holder}")
    ledger.examined(fault := replace(SETTING_IGNORED, fix=fix), 1)
    if setting.used:
        summary = f"{setting.name} was set to {setting.declared}, and {setting.holder} still has {setting.used},"
        row = {"step": setting.step, "setting": setting.name, "declared": setting.declared, "used": setting.used}
        ledger.found(fault, Sighting(summary, 1, {"first at": f"env step {setting.step:,}"}, pd.DataFrame([row])))


@check("env", ShadowedAttribute, [SETTING_IGNORED])
def examine_shadow(shadow: ShadowedAttribute, ledger: Ledger) -> None:
    """Report an attribute that was set on a wrapper, while a layer below uses its own."""
    ledger.examined(fault := replace(SETTING_IGNORED, fix=ON_A_WRAPPER.format(shadow.name)), 1)
    if shadow.name:
        summary = (
            f"{shadow.name} = {shadow.outer} was set on {shadow.layer}, and {shadow.user} still uses {shadow.inner},"
        )
        row = {"env": shadow.env, "setting": shadow.name, "declared": shadow.outer, "used": shadow.inner}
        details = {"first at": f"env {shadow.env}, within {shadow.step:,} env steps in all"}
        ledger.found(fault, Sighting(summary, 1, details, pd.DataFrame([row])))


@check("logging", Interval, [FREQUENCY_UNITS], takes="all")
def examine_intervals(intervals: Sequence[Interval], ledger: Ledger) -> None:
    """Note callback intervals that count calls on several envs, and warn of one that therefore never came."""

    def is_missed(one: Interval) -> bool:
        return one.is_over and one.calls_made < one.calls <= one.calls_made * one.envs

    missed = list(filter(is_missed, intervals))
    fault = replace(FREQUENCY_UNITS, severity="warning", unless="") if missed else FREQUENCY_UNITS
    ledger.examined(fault, len(intervals))
    for one in missed or [one for one in intervals if one.envs > 1]:
        summary = (
            f"{one.callback}'s {one.name} of {one.calls:,} counts steps of the vector env, so with {one.envs} envs it "
            f"is {one.calls * one.envs:,} timesteps"
        ) + (f", and never fired in the run's {one.calls_made * one.envs:,}," if missed else ",")
        row = {"callback": one.callback, "interval": one.calls, "envs": one.envs, "calls_made": one.calls_made}
        ledger.found(fault, Sighting(summary, 1, {}, pd.DataFrame([row]), location=one.location))


@check("update", OptimiserStep, [LEARNING_RATE_NEGATIVE], takes="batches")
def examine_rates(steps: Sequence[OptimiserStep], ledger: Ledger) -> None:
    """Report optimiser steps with a learning rate below zero."""
    ledger.examined(LEARNING_RATE_NEGATIVE, sum(step.calls for step in steps))
    if negative := [step for step in steps if step.rate < 0]:
        first, ledger.location = negative[0], negative[0].location or ledger.location
        details = {"first at": f"{ledger.clock} {first.step:,}, with a rate of {brief(first.rate)}"}
        evidence = pd.DataFrame([(step.step, step.rate) for step in negative], columns=["step", "learning_rate"])
        summary = "the learning rate is below zero"
        ledger.found(LEARNING_RATE_NEGATIVE, Sighting(summary, len(negative), details, evidence))


@check("update", Overshoot, [], takes="all")
def blame_schedule(calls: Sequence[Overshoot], ledger: Ledger) -> None:
    """Point at the schedule that SB3 asked about a progress below zero."""
    cause = f"the last rollout goes past total_timesteps, so progress_remaining is {brief(calls[0].progress_remaining)}"
    ledger.name_cause(LEARNING_RATE_NEGATIVE, cause, LEARNING_RATE_NEGATIVE.fix, calls[0].location)
