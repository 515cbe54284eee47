"""Take absolute paths and host names out of what is going to be shared."""

import platform
import re
from collections.abc import Iterable
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

# TensorBoard puts the writer's host in a file's name, and torch in its default folder's.
_EVENT_FILE = re.compile(r"tfevents\.\d+\.([^\s/]+?)(?:\.\d+\.\d+)?(?:\.v2)?$")
_DATED_FOLDER = re.compile(r"(\b[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d_)[^\s/,]+")
_ROOT = r"(?:\b[A-Za-z]:[\\/]+|\\\\+|(?<![\w.…*)\]>/-])~?/+)"
# Quotes show where a path with spaces ends. Of a path, only the last name is kept.
_QUOTED_PATH = re.compile(rf"""(?<=["']){_ROOT}[^"'\n]*[\\/](?=[^"'\n]*["'])""")
_PATH = re.compile(rf"{_ROOT}(?:[^\s\\/\"']+(?: [^\s\\/\"',]+)?[\\/]+)+")
MIN_HOST_LENGTH = 2


class Anonymiser:
    """Rewords text, knowing this machine's name and those in some files' names."""

    def __init__(self, file_names: Iterable[str]) -> None:
        hosts = {platform.node(), *(found[1] for name in file_names if (found := _EVENT_FILE.search(name)))}
        hosts |= {host.partition(".")[0] for host in hosts}
        longest_first = sorted((host for host in hosts if len(host) >= MIN_HOST_LENGTH), key=len, reverse=True)
        self._hosts = [re.compile(rf"(?<![A-Za-z0-9]){re.escape(host)}(?![A-Za-z0-9])") for host in longest_first]
        self._home = re.compile(re.escape(str(Path.home())) + r"(?![\w\\/])")

    def text(self, text: str) -> str:
        text = _PATH.sub("…/", _QUOTED_PATH.sub("…/", self._home.sub("~", text)))
        for host in self._hosts:
            text = host.sub("host", text)
        return _DATED_FOLDER.sub(r"\1host", re.sub(r"(tfevents\.\d+\.)[^\s/.,:]+", r"\1host", text))

    def __call__(self, value: Any) -> Any:
        """A copy of plain data with every text in it changed."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, pd.DataFrame):
            return value.map(self).rename(columns=self)
        if is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in fields(value) if field.name != "code")
            return replace(value, **{name: self(getattr(value, name)) for name in names})
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        return type(value)(map(self, value)) if isinstance(value, list | tuple) else value
