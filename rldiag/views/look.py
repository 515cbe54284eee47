"""The name under which copies of notebook 05 import `style`."""

from rldiag.views.style import *  # noqa: F403
from rldiag.views.style import line as style  # noqa: F401
