import pytest
import torch
from helpers import ROOT, passed, small_ppo
from stable_baselines3 import PPO

import rldiag
from rldiag.cases.catalog import CASES
from rldiag.cases.editing import edited
from rldiag.cases.training import in_turns


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_fault_is_named_and_its_twin_is_silent(case):
    broken, fixed = rldiag.check(case.record(True)), rldiag.check(case.record(False))
    assert not broken.crashed
    assert broken.codes == case.codes
    assert fixed.ok, fixed
    assert case.codes <= passed(fixed)
    for finding in broken.findings:
        assert len(finding.evidence)
        assert (ROOT / finding.details["more"].split()[-1]).exists()


def test_an_edit_must_match_one_place():
    with pytest.raises(ValueError, match="has it 0 times"):
        edited(PPO, "collect_rollouts", "no such line", "")


def test_models_trained_in_turns_end_as_they_would_alone():
    together = dict(in_turns({0: small_ppo, 1: lambda: small_ppo(seed=1)}, steps=96, turn=32))
    alone = small_ppo().learn(96)
    assert all(map(torch.equal, alone.policy.parameters(), together[0].policy.parameters()))
