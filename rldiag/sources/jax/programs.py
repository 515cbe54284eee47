"""Prepare a jaxpr to be run on the host, and say what it holds: marks, layers, and anything that mustn't run twice."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from rldiag.instrument.locations import is_users_file, line_in_words
from rldiag.sources.jax.marks import ENV_SCOPE, MARK
from rldiag.sources.jax.numpy_rules import RULES

LAYERS = ("dot_general", "conv_general_dilated")
# By primitive, the parameter that holds the one function which it calls.
CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint"), "jaxpr"),
    **dict.fromkeys(("closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
PRINTS = ("debug_callback", "debug_print")  # They return nothing, so they can be left out.
# These may change something outside JAX, whatever they declare; or they need several devices.
NOT_REPLAYED = ("pure_callback", "io_callback", "ffi_call", "shard_map", "xla_pmap")


class CannotReplay(Exception):
    """Says why a compiled call can't be run on the host."""


class JaxOperation:
    """One equation of a jaxpr."""

    def __init__(self, equation: Any) -> None:
        self.equation, self.name, self.params = equation, equation.primitive.name, equation.params
        self.dtypes = [getattr(one.aval, "dtype", None) for one in equation.outvars]
        self.is_of_env = ENV_SCOPE in str(equation.source_info.name_stack)
        has_keys = not all(
            isinstance(getattr(one.aval, "dtype", None), np.dtype) for one in (*equation.invars, *equation.outvars)
        )
        self._rule = None if has_keys else RULES.get(self.name)

    @cached_property
    def inner(self) -> list["JaxProgram"]:
        """The functions that it calls."""
        return [program_of(jaxpr) for jaxpr in core.jaxprs_in_params(self.params)]

    @cached_property
    def is_compiled_whole(self) -> bool:
        """Whether it is a call that is left to JAX in one piece: an env's step, or a draw of random numbers."""
        names = {name for program in self.inner for name in program.names}
        if self.name != "jit" or self.equation.effects or MARK in names or not all(one.is_pure for one in self.inner):
            return False
        return self.is_of_env or (names.isdisjoint(LAYERS) and any(name.startswith("random_") for name in names))

    @cached_property
    def is_pure(self) -> bool:
        """Whether running it again changes nothing. Of another package's primitive, that can't be known."""
        primitive = self.equation.primitive
        if self.name in (MARK, *PRINTS):
            return True
        if self.name in NOT_REPLAYED or (self.equation.effects and not self.inner):
            return False
        return all(one.is_pure for one in self.inner) and (self.name in RULES or primitive in _jaxs_primitives())

    @cached_property
    def lines(self) -> tuple[str, ...]:
        """The user's lines that were on the stack when this operation was traced, the innermost first."""
        traceback = self.equation.source_info.traceback
        frames = (frame for frame in (traceback.frames if traceback else ()) if is_users_file(frame.file_name))
        return tuple(line_in_words(frame.file_name, frame.line_num) for frame in frames)

    @property
    def line(self) -> str | None:
        return next(iter(self.lines), None)

    @cached_property
    def line_in_loss(self) -> str | None:
        """The line in the user's loss function that led to this operation; None outside `jax.grad`."""
        traceback, line = self.equation.source_info.traceback, None
        for frame in traceback.frames if traceback else ():
            if frame.function_name.endswith("value_and_grad_f"):
                return line
            line = line_in_words(frame.file_name, frame.line_num) if is_users_file(frame.file_name) else line
        return None

    def in_jax(self, *operands: Any) -> list[Any]:
        primitive = self.equation.primitive
        results = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return results if primitive.multiple_results else [results]

    def rearranged(self, *operands: Any, **changes: Any) -> list[Any]:
        """Apply it to arrays of another dtype, with some parameters changed."""
        if self._rule is None:
            return list(map(on_host, self.in_jax(*operands)))
        results = self._rule(*operands, **self.params | changes)
        return results if self.equation.primitive.multiple_results else [results]

    def on_host(self, *operands: Any) -> list[Any]:
        results = self.rearranged(*operands)
        return results if self._rule is None else list(map(np.asarray, results, self.dtypes))


class Indexing:
    """Takes a scan's inputs for one turn of its loop. It has the methods of an `JaxOperation`, as `Stacking` has."""

    name, line, params = "index", None, dict[str, Any]()

    def __init__(self, turn: int) -> None:
        self._turn = turn

    def on_host(self, *operands: Any, **_: Any) -> list[Any]:
        return [operands[0][self._turn, ...]]

    in_jax = rearranged = on_host


class Stacking:
    """Joins the outputs of a scan's turns."""

    name, line, params = "stack", None, dict[str, Any]()

    def in_jax(self, *operands: Any) -> list[Any]:
        return [jnp.stack(operands)]

    def on_host(self, *operands: Any, **_: Any) -> list[Any]:
        return [np.stack(operands)] if isinstance(operands[0], np.ndarray) else self.in_jax(*operands)

    rearranged = on_host


AnyOperation = JaxOperation | Indexing | Stacking
indexing, STACKING = cache(Indexing), Stacking()


class CallSite:
    """One chain of calls, from the program's line that made a compiled call down to a function inside it."""

    def __init__(
        self, caller: "CallSite | None", operation: JaxOperation | None = None, line: str | None = None
    ) -> None:
        self._caller, self._operation, self._line = caller, operation, line
        self._inner: dict[JaxOperation, CallSite] = {}

    @property
    def root(self) -> "CallSite":
        return self if self._caller is None else self._caller.root

    @cached_property
    def lines(self) -> tuple[str | None, ...]:
        """The user's lines along the chain. They stay the same when JAX traces a function again."""
        if self._caller is None or self._operation is None:
            return (self._line,)
        return (*self._operation.lines, *self._caller.lines)

    def inside(self, operation: JaxOperation) -> "CallSite":
        if operation not in self._inner:
            self._inner[operation] = CallSite(self, operation)
        return self._inner[operation]

    def location(self) -> str | None:
        if self._caller is None or self._operation is None:
            return self._line
        return self._operation.line or self._caller.location()

    def line_in_loss(self) -> str | None:
        """The line in the user's loss function that led to this call; None outside a loss."""
        if self._caller is None or self._operation is None:
            return None
        return self._caller.line_in_loss() or self._operation.line_in_loss


class JaxProgram:
    """One jaxpr."""

    def __init__(self, jaxpr: Any) -> None:
        self.constants, self.inputs, self.outputs = jaxpr.constvars, jaxpr.invars, jaxpr.outvars
        self.operations = list(map(JaxOperation, jaxpr.eqns))
        self._sites: dict[str | None, CallSite] = {}

    def site_at(self, line: str | None) -> CallSite:
        """The site of the calls that this line of the program makes of it."""
        return self._sites.setdefault(line, CallSite(None, line=line))

    def walk(self) -> Iterator[JaxOperation]:
        """Yield its operations, and those of all that it calls."""
        for operation in self.operations:
            yield operation
            for program in operation.inner:
                yield from program.walk()

    @cached_property
    def names(self) -> set[str]:
        """The names of the primitives in this jaxpr, and in all that it calls."""
        return {
            name for one in self.operations for name in (one.name, *(name for part in one.inner for name in part.names))
        }

    @cached_property
    def marks(self) -> set[str]:
        """The kinds of marks, such as "step" or "loss", in this jaxpr and in all that it calls."""
        return {one.params["kind"] for one in self.walk() if one.name == MARK} if MARK in self.names else set()

    @cached_property
    def is_pure(self) -> bool:
        return all(one.is_pure for one in self.operations)

    @property
    def trains(self) -> bool:
        """Whether it both steps an env and takes a gradient."""
        return {"step", "gradients"} <= self.marks

    @cached_property
    def lacks_marks(self) -> bool:
        """Whether it has a backward pass, or a step of a gymnax env, that no mark stands beside."""
        for one in self.walk():
            if "gradients" not in self.marks and "transpose(" in str(one.equation.source_info.name_stack):
                return True
            if "step" not in self.marks and one.name == "jit" and one.params["name"] == "step":
                return "gymnax" in one.params["jaxpr"].jaxpr.debug_info.func_src_info
        return False

    @cached_property
    def seeds(self) -> tuple[int, ...]:
        """The sizes of the vmaps around a whole training, such as one over seeds; the outermost first."""
        marks = [one.params for one in self.walk() if one.name == MARK] if "loss" in self.marks else []
        deepest = {mark["kind"]: mark["vmaps"] for mark in sorted(marks, key=lambda mark: len(mark["vmaps"]))}
        of_losses = deepest.get("loss", ())
        pairs = zip(of_losses, deepest.get("step", of_losses), strict=False)
        return tuple(one.size for one, _ in takewhile(lambda pair: pair[0].size == pair[1].size, pairs))

    def training_loop(self, site: CallSite) -> tuple[JaxOperation, CallSite] | None:
        """The innermost loop whose every turn collects steps and learns from them, and the site of its body."""
        for one in self.operations:
            for program in (program for program in one.inner if program.trains):
                if found := program.training_loop(site.inside(one)):
                    return found
                if one.name in ("scan", "while"):
                    return one, site.inside(one)
        return None

    def steps(self, site: CallSite) -> Counter[tuple[CallSite, JaxOperation]]:
        """How often it reaches each mark of a step, if it takes every branch, and each `while` loops once."""
        counts: Counter[tuple[CallSite, JaxOperation]] = Counter()
        for one in self.operations if "step" in self.marks else ():
            if one.name == MARK and one.params["kind"] == "step":
                counts[site, one] = 1
            for program in one.inner:
                inner = program.steps(site.inside(one))
                counts.update({mark: count * one.params.get("length", 1) for mark, count in inner.items()})
        return counts


_programs: weakref.WeakKeyDictionary[Any, JaxProgram] = weakref.WeakKeyDictionary()


def program_of(jaxpr: Any) -> JaxProgram:
    """The program of a jaxpr, closed or not, made once."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    if jaxpr not in _programs:
        _programs[jaxpr] = JaxProgram(jaxpr)
    return _programs[jaxpr]


def on_host(value: Any, dtype: Any = None) -> Any:
    """A copy in NumPy, since a call may overwrite its arguments. NumPy has no dtype for a PRNG key."""
    if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
        return jax.random.wrap_key_data(np.array(jax.random.key_data(value)), impl=jax.random.key_impl(value))
    return np.array(value, dtype)


def _jaxs_primitives() -> set[Any]:
    """Collect the primitives that JAX's own modules define. More come as a program imports more of JAX."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax._src")]
    return _primitives_in(tuple(modules))


@cache
def _primitives_in(modules: tuple[Any, ...]) -> set[Any]:
    return {value for module in modules for value in vars(module).values() if isinstance(value, core.Primitive)}
