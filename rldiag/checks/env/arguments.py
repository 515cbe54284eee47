"""Does a gymnax env use the key and the parameters that it is given?"""

import pandas as pd

from rldiag.checks.catalog import check
from rldiag.checks.ledger import Ledger, Sighting
from rldiag.evidence.experiments import KeyUse, ParameterUse
from rldiag.findings import Fault

KEY_IGNORED = Fault(
    "key-ignored",
    "warning",
    "methods that draw",
    harm="Every env, episode and seed gets the same random numbers, so the agent can learn them by heart.",
    fix="draw with jax.random from the key that the method is given, and split it for each draw",
    unless="the draw is meant to be the same each time, as a fixed maze is",
    notebook="18_jax",
    within="in",
)
PARAMS_IGNORED = Fault(
    "params-ignored",
    "warning",
    "methods",
    harm="Changing the parameters changes nothing, so a sweep or a test on other dynamics plays the same task.",
    fix="read each setting from the params argument, and not from self.default_params or a constant",
    unless="those parameters only describe the env, as for its spaces or its pictures",
    notebook="18_jax",
    within="in",
)


@check("env", KeyUse, {KEY_IGNORED: "the env draws no random numbers"})
def examine_key(use: KeyUse, ledger: Ledger) -> None:
    """Report random numbers that don't come from the key."""
    ledger.examined(KEY_IGNORED, use.draws or bool(use.generator))
    if use.generator:
        cause = f"it draws from the global generator of {use.generator}, which under jit happens once, as it is traced"
    elif use.draws and not use.has_key:
        cause = "it draws from a key of its own, and none of its results depends on the one that it is given"
    else:
        return
    evidence = pd.DataFrame([{"method": use.method, "uses_key": use.has_key, "generator": use.generator}])
    ledger.found(
        KEY_IGNORED, Sighting(f"the random numbers of {use.method} ignore its key", 1, {"cause": cause}, evidence)
    )


@check("env", ParameterUse, {PARAMS_IGNORED: "the env has no parameter but its time limit"})
def examine_parameters(use: ParameterUse, ledger: Ledger) -> None:
    """Report a method that reads the env's own parameters in place of those given, or a step that reads none."""
    ledger.examined(PARAMS_IGNORED, bool(use.fields or use.from_own))
    if not (ignored := use.from_own or use.unread):
        return
    names = ", ".join(ignored)
    cause = f"it takes {names} from the env's own parameters" if use.from_own else f"nothing reads {names}"
    evidence = pd.DataFrame({"method": use.method, "parameter": ignored})
    summary = f"{use.method} ignores the parameters that it is given"
    ledger.found(PARAMS_IGNORED, Sighting(summary, 1, {"cause": cause}, evidence))
