"""Which versions of JAX can be read. rldiag hooks a few of its private names, so it keeps to those it was tried on."""

import sys

OLDEST, NEWEST = (0, 10), (0, 10)


def has_hookable_jax() -> bool:
    return OLDEST <= tuple(getattr(sys.modules["jax"], "__version_info__", ())[:2]) <= NEWEST


def other_jax_in_words() -> str:
    """Why no update was seen, in a program that imported another version."""
    version, served = (
        getattr(sys.modules["jax"], "__version__", "?"),
        dict.fromkeys(f"{a}.{b}" for a, b in (OLDEST, NEWEST)),
    )
    return f"no torch optimiser was seen to step, and rldiag reads JAX {' to '.join(served)}, where this is {version}"
