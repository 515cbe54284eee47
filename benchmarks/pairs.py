"""Time two ways of doing one job."""

import multiprocessing
import os
import statistics
from collections.abc import Callable
from typing import Any


def compare(name: str, plain: Callable[[], float], ours: Callable[[], float], pairs: int) -> None:
    """Each function does the job once, and returns its seconds."""
    ratios, seconds = [], []
    for pair in range(pairs):
        # Taking turns at going first keeps a warming or busy machine out of the ratio.
        taken = {work: work() for work in ((plain, ours) if pair % 2 else (ours, plain))}
        ratios.append(taken[ours] / taken[plain])
        seconds.append(taken[plain])
    _report(name, ratios, seconds)


def compare_at_once(name: str, plain: Callable[[], Any], ours: Callable[[], Any], pairs: int) -> None:
    """Both run at once on one core, so a busy machine slows them alike. Each returns its CPU seconds and its result."""
    context, ratios, seconds = multiprocessing.get_context("fork"), [], []

    def pinned(work: Callable[[], Any], pipe: Any) -> None:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        pipe.send(work())

    for _ in range(pairs):
        pipes = [context.Pipe(duplex=False) for _ in range(2)]
        for work, (_, sending) in zip((plain, ours), pipes, strict=True):
            context.Process(target=pinned, args=(work, sending)).start()
            sending.close()
        (plain_seconds, plain_result), (our_seconds, our_result) = (receiving.recv() for receiving, _ in pipes)
        assert plain_result == our_result, "the two ways gave different results"
        ratios.append(our_seconds / plain_seconds)
        seconds.append(plain_seconds)
    _report(name, ratios, seconds)


def _report(name: str, ratios: list[float], seconds: list[float]) -> None:
    spread = f"from {min(ratios):.3f} to {max(ratios):.3f}; plain takes {statistics.median(seconds):.1f} s"
    print(f"{name}: {statistics.median(ratios):.3f} ({spread})", flush=True)
