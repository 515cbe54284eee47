"""Which codes each way in can find. It follows from the evidence that a way gives, and the checks that take it."""

from rldiag.checks.catalog import all_checks, faults

_OF_AN_ENV = "SpaceMembership EnvEpisode FirstActions Sharing FinalHandover ShadowedAttribute Cast FinalObservation"
_OF_UPDATES = (
    "OptimiserStep Loss Logits TargetGradient Accumulation Weights TargetNetwork Blends Choices Finiteness Inputs "
    "GreedyActions PolicyActions PolicyGradient LaterRatio Imitation LogDensity Entropy Temperature CriticFit "
    "NextValue TwinUse ActorObjective ActionUse ScoredSamples InputPair ObjectiveCoverage UntrainedSave HeldScores "
    "Credit"
)
_OF_BUFFERS = "Rollout LogProbs Transitions Episode NormaliserResumption AgeAtResume"
_OF_PREDICT = (
    "EvalObservations StatisticsCount MaskUse ActionModes Decision StatefulCall StatisticsAge EvaluationScores"
)
EVIDENCE = {
    "SB3 under watch": f"{_OF_AN_ENV} {_OF_UPDATES} {_OF_BUFFERS} {_OF_PREDICT} Resumption ResetBoundary Targets "
    "ReplayResumption ResumedSchedule Setting Load CallbackStops BestScore Interval EvaluationLog LoggedValue Readings "
    "TrainingScores LogFile",
    "A loop under watch": f"{_OF_AN_ENV} {_OF_UPDATES} Rollout LogProbs Targets BlankRows Formula "
    "AgentRows TimeOuts Overrun PolicyRows LossObservations ResetRows Episode EnvPair TrainingDecision TrainingCall "
    "EvalObservations StatisticsCount ResumedSchedule TrainingScores EvaluationScores LoopEvaluationScores "
    "TableUpdates IntegerTable WrongRows",
    "A language model": "Labels Completions Probabilities Advantages Signal SideTerm FirstRatio LaterRatio "
    "PolicyGradient Entropy Loss OptimiserStep Accumulation Weights Finiteness",
    "JAX": "Rollout LogProbs Targets BlankRows Formula Overrun PolicyRows LossObservations ResetRows Loss "
    "TargetGradient Weights TargetNetwork Finiteness PolicyGradient Entropy CriticFit NextValue ActorObjective "
    "ActionUse ObjectiveCoverage RecomputedOutputs KeyUse ParameterUse",
    "check(model)": f"{_OF_AN_ENV} {_OF_BUFFERS}",
    "check_eval": f"{_OF_PREDICT} EnvPair",
    "check_env": f"{_OF_AN_ENV} Inputs EnvFiniteness Reseeding OtherActions AfterOtherEpisodes Failure Reuse Signals "
    "Neighbours EpisodeStart ApiTest LastMoves",
    "check_rollout": "Rollout",
    "Log files": "Run",
}
# The codes that a way's evidence has no means to show, though a check on that kind of evidence looks for them.
CANNOT_SHOW = {
    # Its vector envs reset in the same step. A row's own value is allowed for only where advantages are read at a loss.
    "SB3 under watch": "autoreset-step-stored bootstrap-approximated",
    "check(model)": "bootstrap-approximated",
    # A loss doesn't show the dtype in which the rewards were stored.
    "A loop under watch": "bootstrap-rounded",
    # Nor does JAX keep a gradient from one loss to the next. A row's own value is allowed for only on a simulator.
    "JAX": "bootstrap-rounded gradients-not-cleared bootstrap-approximated",
    # Nor do plain arrays, which come with no buffer either.
    "check_rollout": "bootstrap-rounded action-mismatch obs-aliased obs-cast-lossy bootstrap-approximated",
}


def codes_by_way() -> dict[str, set[str]]:
    """Return the codes that each way looks for. `tests/test_ways.py` holds every tick, and every gap, to real runs."""
    found = {}
    for way, kinds in EVIDENCE.items():
        checks = [check for check in all_checks() if check.kind.__name__ in kinds.split()]
        found[way] = {fault.code for check in checks for fault in check.faults} - set(CANNOT_SHOW.get(way, "").split())
    return found


def as_markdown() -> str:
    ways = codes_by_way()
    rows = [["Code", *ways], ["---", *[":-:"] * len(ways)]]
    rows += [[f"`{code}`", *("✓" if code in codes else "" for codes in ways.values())] for code in sorted(faults())]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
