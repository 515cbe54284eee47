"""Compare what each layer of a vector env returned with what the layer above it passed on."""

from typing import Any

import numpy as np

from rldiag.capture.envs.layers import dtypes_of
from rldiag.capture.envs.outputs import Output
from rldiag.capture.locations import line_defining
from rldiag.evidence.arrays import as_parts, cast_like, pick, rows_differ, same
from rldiag.evidence.episodes import Cast, Change, WrapperChange
from rldiag.evidence.steps import Ending

FIRST_CASTS, THEN_EVERY = 64, 64  # steps at which the layers' observations are compared


class VectorLayers:
    """Inside an opaque vector env, calls count only if they add up to its batch and end where it does."""

    def __init__(self, news: list[Any], is_opaque: bool, name: str) -> None:
        self._news, self._is_opaque, self._name = news, is_opaque, name
        self.outputs: list[Output] = []  # of the last step, the outermost first
        self.tells_apart: bool | None = None if is_opaque else True  # None until an episode ends
        self.reports_limits = False  # the outermost layer has, so nothing below it drops them
        self.changes: dict[WrapperChange, None] = {}
        self._steps = 0

    def blame(self, change: Change, layer: Any) -> None:
        if not self.has_reported(change):
            self.changes[WrapperChange(change, type(layer).__name__, line_defining(layer, "step_wait", "step"))] = None

    def has_reported(self, change: Change) -> bool:
        return any(reported.change == change for reported in self.changes)

    def all_changes(self) -> list[WrapperChange]:
        """For the end of a run, since a later step may yet tell the two endings apart."""
        is_blind = self.tells_apart is False
        return [*self.changes, *([WrapperChange("hides its envs", self._name, None)] if is_blind else [])]

    def reconcile(self, top: Output, inner: list[Output]) -> Output:
        """Put the true endings into `top`, and return the innermost output."""
        inner = [output for output in inner if output.size == top.size]
        if self._is_opaque:
            inner = [output for output in inner if output.endings.keys() == top.endings.keys()]
            self.reports_limits |= any(ending.timed_out for ending in top.endings.values())
            if top.endings:
                self.tells_apart = self.tells_apart or any(output.tells_apart for output in (top, *inner))
        self.outputs, self._steps = [top, *inner], self._steps + 1
        for above, below in zip(self.outputs, inner, strict=False):
            for env, ending in below.endings.items():
                self._reconcile_ending(top, above, below, env, ending)
            if not self._is_opaque and (self._steps <= FIRST_CASTS or self._steps % THEN_EVERY == 0):
                self._compare_dtypes(above, below)
        # A wrapper may add endings of its own. One that hides or moves the envs' endings isn't believed.
        if top.endings and self.has_reported("hides endings"):
            for env in top.endings.keys() - self.outputs[-1].endings.keys():
                del top.endings[env]
        return self.outputs[-1]

    def _reconcile_ending(self, top: Output, above: Output, below: Output, env: int, inner: Ending) -> None:
        if env not in top.endings:
            self.blame("hides endings", above.layer)
            top.endings[env] = Ending(inner.terminated, inner.truncated, None, inner.logged)
        ending = top.endings[env]
        if inner.timed_out and ending.terminated:
            self.blame("merges flags", above.layer)
            ending.terminated, ending.truncated = False, True
        if ending.final is None and inner.final is not None and below.observations is not None:
            if not self.has_reported("hides endings"):
                self.blame("drops final", above.layer)
            if same(*(pick(as_parts(output.observations), env) for output in (top, below))):
                ending.final = inner.final

    def _compare_dtypes(self, above: Output, below: Output) -> None:
        """A layer that returns numbers which its own space can't hold loses them if the next goes by that space."""
        declared = dtypes_of(below.layer.observation_space)
        if all(like.dtype in (np.float32, np.float64) for like in declared.values()):
            return
        returned, passed_on = as_parts(below.observations), as_parts(above.observations)
        keys = [key for key in declared.keys() & passed_on.keys() if passed_on[key].dtype == declared[key].dtype]
        given = {key: returned[key] for key in keys if returned[key].dtype != declared[key].dtype}
        kept = cast_like(given, declared)
        if given and all(np.isin(part, passed_on[key]).all() for key, part in kept.items()):
            for env in np.flatnonzero(rows_differ(given, kept, axes=1)).tolist():
                self.blame("casts", above.layer)
                self._news.append(Cast(env, pick(given, env), pick(kept, env)))
