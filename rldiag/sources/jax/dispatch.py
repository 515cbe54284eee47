"""See each compiled call that one thread makes, with its jaxpr and its arguments. JAX's private names are all here.

JAX runs a compiled function from Python once, and from a cache in C++ after that. Clearing that cache brings the next
call back through Python, and compiles nothing. So a call costs nothing while nobody asks to see it.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import jax
from jax._src import api, pjit, source_info_util, traceback_util
from jax._src.sharding_impls import UnspecifiedValue

from rldiag.sources.jax import marks

HOOKED = ((pjit, "_pjit_call_impl_python"), (pjit, "_infer_params"), (api, "vjp"))
CACHES = ("_cpp_pjit_cache_fun_only", "_cpp_pjit_cache_explicit_attributes")

# JAX leaves its own frames out of the program's tracebacks and error messages, and these stand among them.
for _file in (__file__, marks.__file__):
    traceback_util.register_exclusion(_file)
    source_info_util.register_exclusion(_file)


@dataclass
class CompiledCall:
    """One call of a compiled function, outside any trace, that is yet to run."""

    arguments: Sequence[Any]
    params: dict[str, Any]  # of JAX's `jit` primitive
    is_cached: bool = True  # later calls of this function may bypass the listener
    launched: tuple[Any, ...] | None = None

    @property
    def jaxpr(self) -> Any:
        return self.params["jaxpr"]

    @property
    def donated(self) -> list[int]:
        """The places of the arguments whose memory the call may reuse."""
        return [place for place, is_donated in enumerate(self.params["donated_invars"]) if is_donated]

    @property
    def is_plain(self) -> bool:
        """Whether it leaves the placing of its arrays, and the compiler's options, to JAX."""
        params = self.params
        shardings, layouts = (
            (*params["in_shardings"], *params["out_shardings"]),
            (*params["in_layouts"], *params["out_layouts"]),
        )
        has_options = params["compiler_options_kvs"] or any(layout is not None for layout in layouts)
        return not has_options and all(isinstance(one, UnspecifiedValue) for one in shardings)

    def run(self) -> Sequence[Any]:
        """Run it just as JAX would have, and return its results."""
        self.launched = _originals["_pjit_call_impl_python"](*self.arguments, **self.params)
        return self.launched[0]


class CallListener(Protocol):
    def on_call(self, call: CompiledCall) -> Sequence[Any]:
        """Run the call, or an equal one, and return its results."""

    def is_stale(self, jaxpr: Any) -> bool:
        """Whether this was traced before the marks were in place, and must be traced again."""

    def gradient_is_traced(self) -> None: ...

    @property
    def sees_every_call(self) -> bool: ...


_originals: dict[str, Callable[..., Any]] = {}
_listeners: dict[int, list[CallListener]] = {}  # by thread; the last is that of the innermost watch
_paused: set[int] = set()  # the threads in which a listener is at work
_held_back: set[int] = set()  # and those whose calls were kept out of the cache, while each was to be seen
_placing = threading.Lock()


def listen(listener: CallListener, thread: int) -> None:
    with _placing:
        if not _listeners:
            for (owner, name), hook in zip(HOOKED, (_call, _infer_params, _vjp), strict=True):
                _originals[name] = getattr(owner, name)
                setattr(owner, name, hook)
        _listeners.setdefault(thread, []).append(listener)
    see_next_calls()


def stop_listening(listener: CallListener, thread: int) -> None:
    with _placing:
        _listeners[thread].remove(listener)
        if not _listeners[thread]:
            del _listeners[thread]
        if not _listeners:
            for owner, name in HOOKED:
                setattr(owner, name, _originals[name])
    see_next_calls()


def see_next_calls() -> None:
    """Have the next call of every compiled function go through Python, where it is seen and may be cached anew."""
    for name in CACHES:
        getattr(pjit, name).clear()


@contextmanager
def paused() -> Iterator[None]:
    """Keep rldiag's own use of JAX from the listener, and from the marks."""
    thread = threading.get_ident()
    was_paused = thread in _paused
    _paused.add(thread)
    try:
        yield
    finally:
        if not was_paused:
            _paused.discard(thread)


def _listener() -> CallListener | None:
    listeners = _listeners.get(threading.get_ident())
    return listeners[-1] if listeners else None


def _call(*arguments: Any, **params: Any) -> tuple[Any, ...]:
    call, listener = CompiledCall(arguments, params), _listener()
    if listener is None or threading.get_ident() in _paused:
        results = call.run()
    else:
        with paused():
            results = listener.on_call(call)
    if listener is not None and listener.sees_every_call:
        _held_back.add(threading.get_ident())
    elif call.launched is not None and call.is_cached:
        if threading.get_ident() in _held_back:
            _held_back.discard(threading.get_ident())
            see_next_calls()
        return call.launched
    # With no executable to keep, JAX comes back through Python until its cache is cleared.
    return results, None, None, []


def _infer_params(*arguments: Any) -> Any:
    found, listener = _originals["_infer_params"](*arguments), _listener()
    if listener is not None and threading.get_ident() not in _paused and listener.is_stale(found[0].params["jaxpr"]):
        jax.clear_caches()
        return _originals["_infer_params"](*arguments)
    return found


def _vjp(*arguments: Any, **options: Any) -> Any:
    is_of_a_loss = sys._getframe(1).f_code.co_name == "value_and_grad_f"  # and not of a Jacobian
    if is_of_a_loss and (listener := _listener()) is not None and threading.get_ident() not in _paused:
        listener.gradient_is_traced()
        return marks.marked_vjp(_originals["vjp"], *arguments, **options)
    return _originals["vjp"](*arguments, **options)


if hasattr(os, "register_at_fork"):  # A forked env worker would otherwise replay for nobody.
    os.register_at_fork(after_in_child=lambda: _paused.update(_listeners))
