"""docs/ways.md ticks a code for JAX exactly where one of these runs judges it."""

import gymnax
from helpers import passed, ticks
from running import run

import rldiag

RUNS = (
    "jax_ppo recurrent",
    "jax_ppo continuous",
    "jax_q two-steps",
    "jax_q two-steps discount-mismatch",
    "jax_soft_actor",
    "jax_actor_critic autoreset-step-stored",
)


def test_the_ticks_are_those_of_real_runs():
    reports = [run(command).report for command in RUNS]
    judged = {code for report in reports for code in passed(report) | report.codes} - {"bootstrap-rounded"}
    judged |= passed(rldiag.check_env(gymnax.make("CartPole-v1"), steps=200)) - ticks()["check_env"]
    ticked, of_the_env = ticks()["JAX"], ticks()["check_env"]
    assert ticked <= judged, sorted(ticked - judged)
    assert judged <= ticked | of_the_env, sorted(judged - ticked - of_the_env)
