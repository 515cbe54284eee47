"""The versions that a bug report is asked for."""

import platform
from importlib.metadata import distributions

PACKAGES = ("rldiag", "stable-baselines3", "sb3-contrib", "gymnasium", "torch", "numpy", "pandas", "tensorboard")


def installed() -> dict[str, str]:
    found = {name: package.version for name in PACKAGES for package in list(distributions(name=name))[:1]}
    return {"Python": platform.python_version(), "system": f"{platform.system()} {platform.machine()}", **found}
