"""SB3 makes a dated folder in the temporary directory at each call of learn, even for a logger that writes no file."""

import os
import tempfile
from functools import cache
from typing import Any

from stable_baselines3.common import utils


@cache
def leave_no_empty_folders() -> None:
    """Such a logger is given the temporary directory itself. One that writes files is left alone."""
    configure = utils.configure

    def configure_in_place(folder: Any = None, format_strings: list[str] | None = None) -> Any:
        is_silent = format_strings is not None and set(format_strings) <= {"", "stdout"}
        is_homeless = folder is None and not os.environ.get("SB3_LOGDIR")
        return configure(tempfile.gettempdir() if is_silent and is_homeless else folder, format_strings)

    utils.configure = configure_in_place
