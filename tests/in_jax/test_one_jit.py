"""Whole trainings in one jit, on gymnax: each fault is named at its line, and each sound style is OK."""

import jax
import numpy as np
import pytest
from helpers import finding, passed
from running import execute, run

import rldiag
from rldiag.watching import StoppedOnError


def are_equal(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


def test_a_sound_ppo_is_read_back_as_its_equations():
    report = run("jax_ppo", "clipped-value").report
    assert report.ok and {"targets", "update"} <= report.examined
    expected = {"gamma": 0.97, "gae_lambda": 0.9, "clip_range": 0.2, "ent_coef": 0.01, "vf_coef": 0.5}
    assert {name: report.recovered[name] for name in expected} == pytest.approx(expected)
    assert report.algorithm["advantage at a time limit"].text == "A = r − V(s) + 0.97 V(s′)"
    assert report.algorithm["policy"].text == "maximise min(ρ A, clip(ρ, 0.8, 1.2) A)"


@pytest.mark.parametrize(
    "style",
    [
        "one-head cross-entropy no-ratio",
        "standardised-first scaled five-values",
        "own-rewards bfloat16",
        "repeating",
        "envs=256",
    ],
)
def test_other_styles_are_ok(style):
    report = run("jax_ppo", *style.split()).report
    assert report.ok and {"targets", "update"} <= report.examined, report


@pytest.mark.parametrize("style", ["seeds continuous", "seeds-outside recurrent", "chunks", "call-by-call"])
def test_watching_changes_no_bit_of_the_weights(style):
    watched = run("jax_ppo", *style.split())
    assert watched.report.ok, watched.report
    assert are_equal(watched.variables["weights"], execute("jax_ppo", *style.split())["weights"])


@pytest.mark.parametrize(
    ("switches", "code", "line"),
    [
        ("seeds dones-shifted", "dones-shifted", "# advantage"),
        ("boundary-ignored", "boundary-ignored", "# advantage"),
        ("tail-not-bootstrapped", "tail-not-bootstrapped", "# advantage"),
        ("objective-reversed", "objective-reversed", "# clip"),
        ("objective-reversed-step", "objective-reversed", "# clip"),
        ("gradient-blocked", "gradient-blocked", "nn.Dense(1)"),
        ("ratio-wrong", "ratio-wrong", "# ratio"),
        ("clip-wrong", "clip-wrong", "# clip"),
        ("action-mismatch", "action-mismatch", "# ratio"),
        ("loss-broadcast", "loss-broadcast", "# errors"),
        ("entropy-reversed", "entropy-reversed", "# total"),
        ("continuous entropy-reversed", "entropy-reversed", "# total"),
        ("parameters-not-trained updates=70", "parameters-not-trained", "jax.grad"),
    ],
)
def test_a_fault_is_named_at_its_line(switches, code, line):
    ran = run("jax_ppo", *switches.split())
    assert ran.report.codes == {code} and line in ran.line(code)
    assert "torch" not in finding(ran.report, code).details["fix"]


@pytest.mark.parametrize(
    ("switch", "cause"),
    [("recurrent-state-mismatch", "at other steps"), ("recurrent-state-mismatch-last", "begins from")],
)
def test_a_recurrent_network_is_compared_with_what_it_acted_on(switch, cause):
    ran = run("jax_ppo", "recurrent", switch)
    report = ran.report
    assert report.codes == {"recurrent-state-mismatch"} and "targets" in report.examined
    assert "agent.apply(weights, memory, batch" in ran.line("recurrent-state-mismatch")
    assert cause in finding(report, "recurrent-state-mismatch").details["cause"]


@pytest.mark.parametrize("style", [(), ("call-by-call",)])
def test_a_time_limit_that_first_comes_late_is_sought_out(style):
    """It falls in the tenth update, which is neither among the first nor a regular one."""
    late = ("continuous", "limit=310", "updates=12", *style)
    assert "truncation-as-termination" in passed(run("jax_ppo", *late).report)
    found = finding(run("jax_ppo", *late, "truncation-as-termination").report, "truncation-as-termination")
    assert found.details["first at"] == "rollout 9, env 0, row 21 (env step 310)" and "note" not in found.details


def test_the_programs_own_prints_come_once(capfd):
    assert run("jax_ppo", "prints").report.ok
    assert capfd.readouterr().out.count("mean reward") == 10


def test_an_error_stops_the_program_before_its_training_is_compiled(capfd):
    with pytest.raises(StoppedOnError, match="dones-shifted"), rldiag.watch(stop_on_error=True):
        execute("jax_ppo", "dones-shifted", "prints")
    assert "mean reward" not in capfd.readouterr().out


def test_the_training_is_compiled_once_however_often_it_is_called(caplog):
    with jax.log_compiles():
        run("jax_ppo", "chunks")
    compiled = [
        record.getMessage().split()[1] for record in caplog.records if record.getMessage().startswith("Compiling")
    ]
    assert compiled.count("jit(_run)") == 1 and "jit(<lambda>)" not in compiled


def test_a_call_that_was_compiled_ahead_of_time_is_no_ok():
    report = run("jax_ppo", "ahead-of-time").report
    assert not report.ok and "lower().compile()" in report.not_examined["targets"]


@pytest.mark.parametrize("style", [(), ("seeds",)])
def test_a_replay_memory_inside_the_jit(style):
    """Under vmap the warm-up runs its update too, on rows that are yet to be filled, and throws the result away."""
    report = run("jax_q_on_gymnax", *style).report
    assert report.ok and report.recovered["gamma"] == pytest.approx(0.9) and "only the first" in str(report)
    broken = run("jax_q_on_gymnax", *style, "reset-obs-as-next-obs")
    assert broken.report.codes == {"reset-obs-as-next-obs"} and "# targets" in broken.line("reset-obs-as-next-obs")
