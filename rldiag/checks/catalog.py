"""Every fault, gathered from beside the checks that look for them."""

from importlib import import_module
from pkgutil import walk_packages

from rldiag import checks
from rldiag.findings import SEVERITIES, Fault


def faults() -> dict[str, Fault]:
    """By code, in the notebooks' order."""
    modules = (import_module(one.name) for one in walk_packages(checks.__path__, f"{checks.__name__}."))
    found = {value for module in modules for value in vars(module).values() if isinstance(value, Fault)}
    ordered = sorted(found, key=lambda fault: (fault.notebook, SEVERITIES.index(fault.severity), fault.code))
    return {fault.code: fault for fault in ordered}
