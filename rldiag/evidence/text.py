"""Users' text, made safe for a terminal."""

import re

# Control characters but the line feed and the tab, and the marks that turn text round.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With whatever a terminal would act on spelled out."""
    return _ACTIVE.sub(lambda found: repr(found[0])[1:-1], text)
