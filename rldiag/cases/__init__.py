"""Broken and fixed pairs, for the tests, the notebooks and the scoreboard."""

from rldiag.cases import scratch

scratch.leave_no_empty_folders()
