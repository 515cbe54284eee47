"""The interpreter agrees with JAX, runs nothing twice that could act outside it, and leaves JAX as it found it."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PROGRAMS
from jax._src import pjit
from jax.experimental import io_callback
from running import execute, run

import rldiag
from rldiag.infer.rows import Observations
from rldiag.sources.jax import versions
from rldiag.sources.jax.interpreter import Interpreter
from rldiag.sources.jax.numpy_rules import RULES
from rldiag.sources.jax.programs import CallSite, program_of
from rldiag.sources.jax.tape import JaxTape

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
INDEX = np.array([[3, -1], [0, 9], [2, 2]])
lax = jax.lax
FUNCTIONS = [
    lambda x: [
        one(x) for one in (jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.exp, jnp.expm1, jnp.tanh, jnp.sin, jnp.cos)
    ],
    lambda x: [one(x * x) for one in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt, jax.nn.sigmoid, jnp.square, jnp.copy)],
    lambda x: (x**3, (x * x) ** x, x % 0.3, lax.clamp(-0.5, x, 0.5), jnp.isfinite(1 / jnp.round(x)), -x, x.clip(0, 1)),
    lambda x: (x == x[0], x != 0, x < 0, x <= 0, x >= 1, ~((x > 0) & (x < 1) | (x < -1)) ^ (x > 2)),
    lambda x: (lax.div((9 * x).astype(int), 4), (9 * x).astype(int) // 4, (9 * x).astype(int) % -4),
    lambda x: (x.sum(1), x.prod((0, 2)), x.max(0), x.min(), (x > 0).all(1), (x > 0).any(2), x.argmax(1), x.argmin(-1)),
    lambda x: (
        x.T,
        x[::-1, 1:, ::2],
        x.reshape(6, -1),
        x[:, :1].squeeze(1),
        jnp.split(x, [1], 2),
        jnp.unstack(x, axis=1),
    ),
    lambda x: (
        jnp.concatenate([x, x], 1),
        jnp.stack([x, -x], 2),
        jnp.arange(4) + x[..., 0],
        lax.reshape(x, (60,), (2, 0, 1)),
    ),
    lambda x: (lax.dynamic_slice(x, (2, 3, -9), (2, 2, 2)), lax.dynamic_update_slice(x, x[:2, :2], (5, 1, 0))),
    lambda x: (x[INDEX], x[:, INDEX, 1:3], jnp.take(x, INDEX, 2), jnp.take_along_axis(x, INDEX[..., None], 1)),
    lambda x: jax.vmap(lambda rows, start: lax.dynamic_slice(rows, start, (2, 3)))(x, INDEX),
    lambda x: (x @ x[0].T, jnp.einsum("abc,adc->dba", x, x), jnp.einsum("abc,abc->b", x, x), x[0, 0] @ x[0, 1]),
    lambda x: jax.grad(lambda x: (jnp.tanh(lax.stop_gradient(x) * x) * x).sum())(x),
    lambda x: lax.scan(lambda total, row: (total + row, total * row), x[0], x, reverse=True),
    lambda x: jax.vmap(lambda row: lax.while_loop(lambda one: one.sum() < 9, lambda one: one + 0.1, row))(x),
    lambda x: (lax.switch(x[0, 0].argmax(), [jnp.sin, jnp.cos], x), lax.select_n(jnp.int32(2), x, -x, 2 * x)),
    lambda x: (jax.random.normal(jax.random.key(1), (2,)), jnp.sort(x), x.at[INDEX].add(1), jax.nn.relu(x)),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_replay_gives_jaxs_numbers(function):
    tape, jaxpr, site = JaxTape(Observations(), lambda: None), jax.make_jaxpr(function)(X), CallSite(None)
    with np.errstate(all="ignore"):
        replayed = Interpreter(tape, None).run(jaxpr, [tape.node_of(X, X.dtype, site)], site)
    for node, real in zip(replayed, jax.tree.leaves(jax.jit(function)(X)), strict=True):
        assert (node.shape, node.value.dtype) == (real.shape, real.dtype)
        np.testing.assert_allclose(node.value, real, rtol=2e-5, atol=1e-6)


def test_those_functions_use_every_rule():
    used = {name for function in FUNCTIONS for name in program_of(jax.make_jaxpr(function)(X)).names}
    assert set(RULES) - used <= {"name", "one_minus_square"}


def fit(weights, inputs):
    return weights - 0.1 * jax.grad(lambda weights: ((inputs @ weights - inputs[..., :1]) ** 2).mean())(weights)


def test_a_callback_into_python_is_never_run_twice():
    calls = []

    def step_an_env():
        calls.append(1)
        return X[0]

    with rldiag.watch() as recording:
        jax.jit(lambda weights: fit(weights, io_callback(step_an_env, X[0])))(jnp.ones((5, 1))).block_until_ready()
    report = rldiag.check(recording)
    assert len(calls) == 1 and not report.ok and not report.crashed
    assert "io_callback, at test_replays.py" in report.not_examined["targets"] and "check_rollout" in str(report)


@pytest.mark.parametrize(
    "transform",
    [
        lambda weights: jax.grad(lambda weights: fit(fit(weights, X), X).sum())(weights),
        lambda weights: jax.hessian(lambda weights: jnp.tanh(fit(weights, X)).sum())(weights),
        lambda weights: jax.vmap(jax.checkpoint(fit), (None, 1))(weights, X),
        lambda weights: jax.pmap(fit)(weights[None], X[None]),
        lambda weights: jax.jit(fit, donate_argnums=0)(weights + 0, X),
        lambda weights: jax.disable_jit()(fit)(weights, X),
    ],
)
def test_a_marked_gradient_goes_through_other_transforms(transform):
    with rldiag.watch() as recording:
        watched = transform(jnp.ones((5, 1)))
    report = rldiag.check(recording)
    assert not report.crashed, report.crashed[0].traceback
    assert not report.ok and not report.findings and np.array_equal(watched, transform(jnp.ones((5, 1))))


def test_between_windows_and_after_the_watch_calls_bypass_python(monkeypatch):
    original, calls = pjit._pjit_call_impl_python, []
    monkeypatch.setattr(
        pjit, "_pjit_call_impl_python", counting := lambda *a, **k: calls.append(1) or original(*a, **k)
    )
    run("jax_q", "steps=6000")
    assert 0 < len(calls) < 15_000 / 4  # The program makes about 15,000, and the windows are densest at first.
    assert pjit._pjit_call_impl_python is counting and "rldiag" not in str(jax.make_jaxpr(lambda w: fit(w, X))(X[0].T))


@pytest.mark.parametrize("switches", [(), ("recurrent-state-mismatch",)])
def test_an_env_that_is_the_programs_own_code(switches):
    report = run("jax_own_env", *switches).report
    assert report.codes == set(switches) and report.ok == (not switches)
    assert "targets" in report.not_examined and "taken as given" in " ".join(str(report).split())


def test_an_env_of_another_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "brax", sys)
    with rldiag.watch() as recording:
        jax.jit(fit)(jnp.ones((5, 1)), X)
    reason = rldiag.check(recording).not_examined["targets"]
    assert "not those of brax" in reason and "check_rollout" in reason


def test_another_version_of_jax_is_named_and_left_alone(monkeypatch):
    monkeypatch.setattr(versions, "NEWEST", (0, 1))
    with rldiag.watch() as recording:
        execute("jax_q", "steps=120")
    report = rldiag.check(recording)
    assert not report.ok and not report.crashed and f"this is {jax.__version__}" in report.not_examined["targets"]
    assert run("q_agent").report.ok


def test_it_needs_no_torch_and_rldiag_loads_no_jax(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    script = (
        "import sys; sys.path[:0] = ['.', sys.argv.pop(1)]; import rldiag.cli; assert 'jax' not in sys.modules; "
        "rldiag.cli.main()"
    )
    arguments = [str(PROGRAMS), "run", str(PROGRAMS / "jax_actor_critic.py"), "dones-shifted"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "ERROR dones-shifted" in done.stdout and "crashed" not in done.stdout, done.stderr
