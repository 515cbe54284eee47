"""Find the bugs in reinforcement learning that raise no error."""

from rldiag.api import check, check_rollout, step_through, watch
from rldiag.findings import Finding
from rldiag.recording import Recording
from rldiag.report import Report

__all__ = ["Finding", "Recording", "Report", "check", "check_rollout", "step_through", "watch"]
