"""JAX learners whose loop is in Python, on Gymnasium's envs."""

import jax
import numpy as np
import pytest
from helpers import finding
from running import execute, run


@pytest.mark.parametrize(
    "style", ["nnx double", "equinox one-hot", "duelling huber", "convolution two-calls", "lake", "eager steps=240"]
)
def test_a_sound_q_learner_is_ok_and_unchanged(style):
    watched = run("jax_q", *style.split())
    assert watched.report.ok and watched.report.recovered["gamma"] == pytest.approx(0.95), watched.report
    unwatched = execute("jax_q", *style.split())["weights"]
    assert all(map(np.array_equal, *map(jax.tree.leaves, (watched.variables["weights"], unwatched))))


def test_the_equations_say_what_the_next_value_is_and_what_is_minimised():
    plain, other = (run("jax_q", *style).report.algorithm for style in ((), ("double", "huber")))
    assert plain["next value"].text == "V(s′) = max Q′(s′, ·)" and plain["critic"].text == "minimise (Q(s, a) − y)²"
    assert "argmax Q(s′, ·)" in other["next value"].text and other["critic"].text == "minimise loss(Q(s, a), y)"


@pytest.mark.parametrize(
    ("program", "switch", "code", "line"),
    [
        ("jax_q", "truncation-as-termination", "truncation-as-termination", "# targets"),
        ("jax_q", "termination-bootstrapped", "termination-bootstrapped", "# targets"),
        ("jax_q two-steps", "nstep-crosses-boundary", "nstep-crosses-boundary", "# targets"),
        ("jax_actor_critic", "autoreset-step-stored", "autoreset-step-stored", "# advantages"),
        ("jax_q", "own-row", "input-mismatch", "# targets"),
        ("jax_q", "formula-mismatch", "formula-mismatch", "# targets"),
        ("jax_q", "bootstrap-wrong", "bootstrap-wrong", "# best"),
        ("jax_q", "target-not-detached", "target-not-detached", "# loss"),
        ("jax_q", "loss-broadcast", "loss-broadcast", "# loss"),
        ("jax_q nnx", "objective-reversed", "objective-reversed", "# loss"),
        ("jax_q", "non-finite-value", "non-finite-value", "# not finite"),
        ("jax_q", "parameters-not-trained", "parameters-not-trained", "jax.grad"),
        ("jax_actor_critic", "dones-shifted", "dones-shifted", "# advantages"),
        ("jax_actor_critic", "truncation-as-termination", "truncation-as-termination", "# advantages"),
        ("jax_actor_critic", "objective-reversed", "objective-reversed", "# loss"),
        ("jax_actor_critic", "target-not-detached", "target-not-detached", "# loss"),
        ("jax_soft_actor", "bootstrap-wrong", "bootstrap-wrong", "targets ="),
        ("jax_soft_actor", "entropy-reversed-target", "entropy-reversed", "targets ="),
        ("jax_soft_actor", "entropy-reversed", "entropy-reversed", "cost"),
        ("jax_soft_actor", "objective-reversed", "objective-reversed", "cost"),
        ("jax_soft_actor deterministic", "stored-actions", "gradient-blocked", "cost"),
    ],
)
def test_a_fault_is_named_at_its_line(program, switch, code, line):
    ran = run(program, switch)
    assert ran.report.codes == {code} and line in ran.line(code)
    assert not any(word in finding(ran.report, code).details["fix"] for word in ("torch", "detach", "dim=", "backward"))


@pytest.mark.parametrize("style", [(), ("logpdf",)])
def test_a_soft_actor_is_read_with_its_twins_and_its_temperature(style):
    report = run("jax_soft_actor", *style).report
    assert report.ok and report.algorithm["next value"].text == "V(s′) = min_i Q′_i(s′, a′) − 0.2 log π(a′|s′)"


def test_a_deterministic_actor_is_ok():
    assert run("jax_soft_actor", "deterministic").report.ok


def test_rows_that_only_pad_a_batch_are_left_out():
    assert run("jax_actor_critic", "padded").report.ok
    assert run("jax_actor_critic", "padded", "dones-shifted").report.codes == {"dones-shifted"}


def test_advantages_in_numpy_with_evaluations_in_between():
    report = run("jax_actor_critic", "evaluates", "updates=40").report
    assert report.ok and (report.recovered["gamma"], report.recovered["gae_lambda"]) == pytest.approx((0.98, 0.8))
    assert report.health.eval_return.count() == 10
