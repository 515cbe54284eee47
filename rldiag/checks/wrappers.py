"""Where a wrapper is the cause of a finding, say so, and leave the learner out of the fix."""

from collections.abc import Sequence
from dataclasses import replace

from rldiag.checks.advantages import mistakes
from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger
from rldiag.checks.observations import OBS_CAST_LOSSY
from rldiag.evidence.episodes import Change, WrapperChange
from rldiag.findings import Fault

TIME_LIMITS = [mistakes.TRUNCATION_AS_TERMINATION, mistakes.RESET_OBS_AS_NEXT_OBS]
# What the layer does, the fix, and the findings that follow from it.
BLAME: dict[Change, tuple[str, str, list[Fault]]] = {
    "merges flags": (
        "turns the time limit below it into a termination",
        "make {} pass a time limit on as one: as truncated, or in an SB3 VecEnv as info['TimeLimit.truncated'], with "
        "the final observation in info['terminal_observation']",
        TIME_LIMITS,
    ),
    "hides endings": (
        "doesn't pass on the endings of the envs below it",
        "make {} return the done flags that it was given",
        [mistakes.BOUNDARY_IGNORED, mistakes.TERMINATION_BOOTSTRAPPED, mistakes.DONES_SHIFTED, *TIME_LIMITS],
    ),
    "drops final": ("takes the final observation out of info", "make {} leave it there", TIME_LIMITS),
    "is bypassed": (
        "changes each step above VecNormalize, and an off-policy learner stores the step from below that",
        "put {} inside VecNormalize",
        [mistakes.UNEXPLAINED_MISMATCH],
    ),
    "casts": (
        "casts what the layer below it returns to the dtype that this layer declares",
        "give the env a float32 observation_space, or put {} below the layer that makes fractions",
        [OBS_CAST_LOSSY],
    ),
}


@check("env", WrapperChange, [], takes="all")
def blame(changes: Sequence[WrapperChange], ledger: Ledger) -> None:
    for wrapper in changes:
        if wrapper.change == "hides its envs":
            reason = f"{wrapper.layer} reports only that an episode is done, and rldiag can't see the flags inside it"
            ledger.remarks.append(f"{reason}, so a time limit would be counted as a termination")
            ledger.skip([*TIME_LIMITS, mistakes.TERMINATION_BOOTSTRAPPED, mistakes.BOOTSTRAP_ROUNDED], reason)
            del ledger.chances[mistakes.TERMINATION_BOOTSTRAPPED.code]
            ledger.seen["episode ends"] += ledger.seen.pop("terminations", 0) + ledger.seen.pop("truncations", 0)
            continue
        does, fix, faults = BLAME[wrapper.change]
        for code in (fault.code for fault in faults if fault.code in ledger.sightings):
            sighting, fault = ledger.sightings[code], ledger.faults[code]
            sighting.details["cause"] = f"A wrapper, {wrapper.layer}, {does}"
            sighting.location = wrapper.location or sighting.location
            unless = fault.unless if fault.severity == "warning" else ""
            ledger.faults[code] = replace(fault, fix=fix.format(wrapper.layer), unless=unless)
