"""Time two ways of doing one job, in turns."""

import statistics
from collections.abc import Callable


def compare(name: str, plain: Callable[[], float], ours: Callable[[], float], pairs: int) -> None:
    """Each function does the job once, and returns its seconds."""
    ratios, seconds = [], []
    for pair in range(pairs):
        # Taking turns at going first keeps a warming or busy machine out of the ratio.
        taken = {work: work() for work in ((plain, ours) if pair % 2 else (ours, plain))}
        ratios.append(taken[ours] / taken[plain])
        seconds.append(taken[plain])
    spread = f"from {min(ratios):.3f} to {max(ratios):.3f}; plain takes {statistics.median(seconds):.1f} s"
    print(f"{name}: {statistics.median(ratios):.3f} ({spread})", flush=True)
