"""Why each kind of evidence on an update, or on the env that it learns from, may not come."""

from rldiag.evidence import completions, env, experiments, objectives
from rldiag.evidence.acting import Choices, GreedyActions, PolicyActions
from rldiag.evidence.agents import AgentRows
from rldiag.evidence.blends import Blends
from rldiag.evidence.decisions import RecomputedOutputs
from rldiag.evidence.feed import Feed
from rldiag.evidence.games import Credit
from rldiag.evidence.resuming import ShadowedAttribute
from rldiag.evidence.tables import IntegerTable
from rldiag.evidence.time_outs import TimeOuts
from rldiag.evidence.updates import (
    Accumulation,
    Finiteness,
    Logits,
    Loss,
    OptimiserStep,
    TargetGradient,
    TargetNetwork,
    Weights,
)

OF_OBJECTIVES = (
    objectives.PolicyGradient,
    objectives.ActorObjective,
    objectives.CriticFit,
    objectives.NextValue,
    objectives.Entropy,
    objectives.LogDensity,
    objectives.InputPair,
)
OF_UPDATES = (
    *OF_OBJECTIVES,
    OptimiserStep,
    Loss,
    Logits,
    TargetGradient,
    Accumulation,
    Weights,
    TargetNetwork,
    Blends,
    Choices,
    Finiteness,
    env.Inputs,
)
OF_LANGUAGE = (
    completions.Labels,
    completions.Completions,
    completions.Probabilities,
    completions.Advantages,
    completions.Signal,
    completions.SideTerm,
)


def expect_no_experiments(feed: Feed) -> None:
    kinds = experiments.AfterOtherEpisodes, experiments.Reseeding, experiments.OtherActions, experiments.Failure
    more = experiments.Signals, experiments.LastMoves, experiments.KeyUse, experiments.ParameterUse
    feed.expect("that takes rldiag.check_env", *kinds, *more, applies=False)


def expect_other_worlds(feed: Feed) -> None:
    """For the checks that only some kinds of env or learner have. Their own sources may give a better reason."""
    feed.expect("the env isn't a simulator that reports time-outs", TimeOuts, applies=False)
    feed.expect("the env has one agent", AgentRows, applies=False)
    feed.expect("two players weren't declared, or seen to take turns", Credit, applies=False)
    feed.expect("the learner has no table", IntegerTable, applies=False)
    feed.expect(
        "rldiag compares this only in a recurrent JAX network that acts and learns", RecomputedOutputs, applies=False
    )
    feed.expect("the learner is no language model", *OF_LANGUAGE, applies=False)


def expect_env(feed: Feed) -> None:
    feed.expect("no env with wrappers was seen", ShadowedAttribute, applies=False)
    feed.expect("no observation was seen from an env with a space that has bounds", env.SpaceMembership)
    feed.expect("no whole episode was seen, or rldiag can't reach the envs inside the vector env", env.EnvEpisode)
    feed.expect(
        "no actions were seen to reach an env with a bounded, continuous space", env.FirstActions, applies=False
    )
    feed.expect("no episode ended under a vector wrapper that changes observations", env.FinalHandover, applies=False)
    feed.expect("no two envs were seen to step in one process", env.Sharing, applies=False)


def expect_updates(feed: Feed) -> None:
    """Once a learner is known to update."""
    feed.expect("no loss was seen; rldiag can't see one that is computed in compiled code", Loss)
    feed.expect("no loss was recognised as a critic's or a policy's", objectives.CriticFit, objectives.InputPair)
    kinds = objectives.PolicyGradient, objectives.ActorObjective, objectives.Entropy, objectives.LogDensity
    feed.expect("no loss was seen to have such a term", *kinds, objectives.NextValue, applies=False)
    feed.expect("no input of a network's first layer was seen", env.Inputs)
    feed.expect("nothing was seen to be used as logits", Logits, applies=False)
    feed.expect("no bootstrapped target, and no advantage from a critic, was found", TargetGradient)
    feed.expect("no two consecutive steps of one optimiser were checked", Accumulation)
    feed.expect("the run hasn't ended yet", Weights, Finiteness)
    feed.expect("no target was seen to bootstrap from a network of its own", TargetNetwork, Blends, applies=False)
    feed.expect("no network was seen to choose an action for one of the env's observations", Choices)
    feed.expect(
        "no action was seen to come from action values or a continuous policy",
        GreedyActions,
        PolicyActions,
        applies=False,
    )


def expect_jax(feed: Feed) -> None:
    """Once a learner is known to update in JAX."""
    expect_updates(feed)
    feed.is_jax = True
    feed.expect("no loss was replayed", Loss)
    feed.expect("in JAX, a negative rate is named as objective-reversed", OptimiserStep, applies=False)
    feed.expect("JAX keeps no gradient from one loss to the next", Accumulation, applies=False)
    of_torch = (
        Logits,
        Blends,
        Choices,
        GreedyActions,
        PolicyActions,
        env.Inputs,
        objectives.InputPair,
        objectives.LogDensity,
    )
    feed.expect("rldiag checks this only in torch", *of_torch, applies=False)
