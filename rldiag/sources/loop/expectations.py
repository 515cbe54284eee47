"""Why each kind of evidence may not come from a hand-written loop."""

from rldiag.evidence import resuming
from rldiag.evidence.acting import Overrun, PolicyRows
from rldiag.evidence.coverage import CALL_TO_ADD
from rldiag.evidence.decisions import Decision, StatefulCall
from rldiag.evidence.episodes import Cast, Episode, Resumption
from rldiag.evidence.evaluation import ActionModes, EvalObservations, MaskUse, StatisticsCount
from rldiag.evidence.feed import Feed
from rldiag.evidence.logged import EvaluationLog, LoggedValue, Readings
from rldiag.evidence.rollout import LogProbs, Rollout
from rldiag.evidence.scores import LoopEvaluationScores
from rldiag.evidence.targets import LossObservations, Targets
from rldiag.evidence.transitions import Transitions
from rldiag.evidence.updates import ResetRows
from rldiag.sources.scores.keeper import Scorekeeper
from rldiag.sources.updates.expectations import OF_UPDATES, expect_env, expect_no_experiments, expect_other_worlds

NO_UPDATE = "no torch optimiser was seen to step after an env did, outside compiled code, and JAX took no gradient"
ONLY_SB3 = "rldiag checks this only in an SB3 model"
OF_PREDICT = (ActionModes, MaskUse, Decision, StatefulCall)


def expect_of_a_loop(feed: Feed) -> None:
    """Set up the feed of a loop that has done nothing yet."""
    feed.subject, feed.idle, feed.required = "the program's own loop", True, ("targets",)
    feed.expect(NO_UPDATE + CALL_TO_ADD, Rollout, Targets)
    feed.expect("rldiag looks inside a replay buffer only if it is SB3's", Transitions, applies=False)
    feed.expect(NO_UPDATE, *OF_UPDATES)
    expect_env(feed)
    expect_no_experiments(feed)
    expect_other_worlds(feed)
    feed.expect("the loss's inputs couldn't be matched to any observation of the env", LossObservations)
    feed.expect("no policy was seen to learn from a rollout", PolicyRows, applies=False)
    feed.expect("no env step was seen after an episode's end", Overrun)
    feed.expect("no env step was an autoreset step", ResetRows)
    feed.expect(
        "no whole episode was seen to be trained on, or rldiag can't reach the envs inside the vector env", Episode
    )
    feed.expect("no vector env was seen to cast an observation", Cast)
    feed.expect("no loss was seen to compare new probabilities with stored ones", LogProbs)
    feed.expect("rldiag checks this only in SB3's logger", LoggedValue, Readings, EvaluationLog, applies=False)
    feed.expect("rldiag checks this only in an SB3 model's predict", *OF_PREDICT, applies=False)
    Scorekeeper.expect(feed, "nothing was logged after an episode's end")
    feed.expect("training was never interrupted, by an evaluation or a reset", Resumption)
    feed.expect("no evaluation was seen", EvalObservations, StatisticsCount)
    feed.expect(ONLY_SB3, *resuming.OF_RESUMING, *resuming.OF_FILES, applies=False)
    feed.expect(ONLY_SB3, resuming.Load, resuming.StatisticsAge, resuming.Interval, applies=False)
    feed.expect("no optimiser's state was loaded", resuming.ResumedSchedule, applies=False)


def expect_evaluation(feed: Feed) -> None:
    """Replace the reason that no evaluation was seen, once an env has been played that isn't learned from."""
    feed.expect("the policy wasn't seen to get normalised observations in training", EvalObservations)
    feed.expect("the evaluation env wasn't seen to normalise the policy's observations", StatisticsCount)
    feed.expect("the evaluation's results weren't seen to be logged", LoopEvaluationScores)
