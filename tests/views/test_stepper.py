import re

import ipywidgets
import pytest
from helpers import small_ppo, watched
from stable_baselines3 import PPO

import rldiag
from rldiag.cases.catalog import CASES
from rldiag.cases.editing import edited
from rldiag.cases.stock import OneArray
from rldiag.cases.training import small_dqn, with_constant_critic
from rldiag.envs import Counter, Scripted
from rldiag.views import plots
from rldiag.views.live import Explorer

Shifted = edited(PPO, "collect_rollouts", "self._last_episode_starts,", "dones,")


def counter_stepper(algorithm):
    model = small_ppo(Counter(), algorithm, n_steps=9, batch_size=9, gae_lambda=1.0)
    return rldiag.step_through(watched(with_constant_critic(model), 18))


def selected_row(stepper):
    row = re.search(r'<tr class="rldiag-selected".*?</tr>', stepper.table.value).group()
    return re.findall(r'<td(?: class="rldiag-(\w+)")?[^>]*>([^<]*)', row)


def test_it_opens_on_the_first_difference_and_spells_it_out():
    stepper = counter_stepper(Shifted)
    assert stepper.slider.value == 0
    assert selected_row(stepper)[-1] == ("inherits", "0")
    assert ("differs", "·") in selected_row(stepper)
    stepper.next_difference.click()
    assert selected_row(stepper)[-1] == ("differs", "0")
    assert "= 0 + 0.9 × 0 − 0 + 0.9 × 1 × 1\n" in stepper.table.value
    assert "= 0.9\n" in stepper.table.value


def test_jumps_go_round_and_choices_change_the_sheet():
    stepper = counter_stepper(PPO)
    assert stepper.next_difference.disabled and "0 of 9 rows differ" in stepper.table.value
    visited = []
    for _ in range(4):
        stepper.next_ending.click()
        visited.append(stepper.slider.value)
    assert visited == [2, 5, 8, 2]
    stepper.choices["rollout"].value = 1
    assert "rollout 1, env 0" in repr(stepper)


@pytest.mark.parametrize("case", [case for case in CASES if case.steps], ids=lambda case: case.name)
def test_every_row_renders_and_only_the_broken_run_is_marked(case):
    for broken in (True, False):
        stepper = rldiag.step_through(case.record(broken))
        assert ('class="rldiag-differs"' in stepper.table.value) == broken
        for row in range(stepper.slider.max + 1):
            stepper.slider.value = row
            assert selected_row(stepper)[0][1] == f"▶ {row}"


def test_it_leaves_a_still_and_shows_its_own_errors():
    stepper = counter_stepper(PPO)
    assert stepper._repr_mimebundle_().keys() >= {"image/png", "text/html", "text/plain"}
    stepper._sheet.explain = lambda row: 1 / 0
    stepper.slider.value = 3
    assert "ZeroDivisionError" in stepper.table.value


def test_an_explorer_redraws_and_shows_errors():
    explorer = Explorer(lambda n: plots.by_row("$x_{", "", truth=[1 / n]), n=ipywidgets.IntSlider(1))
    before = explorer.image.value
    explorer.controls["n"].value = 2
    assert explorer.image.value != before and not explorer.problem.value
    explorer.controls["n"].value = 0
    assert "ZeroDivisionError" in explorer.problem.value


@pytest.mark.parametrize("case", [case for case in CASES if not case.steps], ids=lambda case: case.name)
def test_it_never_opens_on_clean_rows_where_the_report_has_a_fault(case):
    stepper = rldiag.step_through(case.record(True))
    assert 'class="rldiag-differs"' in stepper.table.value and ";0 of" not in stepper.table.value


@pytest.mark.parametrize(("build", "view"), [(small_ppo, "rollouts"), (small_dqn, "replay")])
def test_an_overwritten_final_observation_is_marked_on_its_row(build, view):
    recording = watched(build(OneArray(Scripted())), 48)
    stepper = rldiag.step_through(recording)
    assert rldiag.check(recording).codes == {"obs-aliased"} and stepper.view.value == view
    assert "differs" in [mark for mark, _ in selected_row(stepper)]
    assert stepper.slider.value == (6 if view == "rollouts" else 2)  # the first final observation that is read


def test_copies_of_the_released_notebooks_still_find_their_names():
    from rldiag.views import look

    assert look.style("truth")["color"] == look.ROLES["truth"]["color"]
    assert look.picture_of(look.finish(look.new_axes()[0], "title"))._repr_png_()
