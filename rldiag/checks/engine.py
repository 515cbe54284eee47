"""Feed one learner's evidence to the checks that take it, and draw up the verdict."""

from collections import defaultdict
from contextlib import suppress
from copy import copy, deepcopy
from typing import Any

from rldiag.checks import health
from rldiag.checks.agents import with_agents
from rldiag.checks.catalog import Check, all_checks
from rldiag.checks.ledger import Ledger
from rldiag.evidence.arrays import size_in_bytes
from rldiag.evidence.completions import Advantages
from rldiag.evidence.decisions import Decision
from rldiag.evidence.env import Inputs
from rldiag.evidence.equations import in_order
from rldiag.evidence.feed import STAGES, Feed, Stage
from rldiag.evidence.formulas import Formula
from rldiag.evidence.health import HealthLog
from rldiag.evidence.objectives import ActorObjective, CriticFit, Imitation, PolicyGradient
from rldiag.evidence.rollout import Rollout
from rldiag.evidence.saved import KEEP_FIRST
from rldiag.evidence.targets import Targets
from rldiag.evidence.transitions import Transitions
from rldiag.findings import Crashed, Finding, Outcome, Passed, Skipped
from rldiag.recording import LearnerRecord, Recording

# Small pieces are checked in batches: it costs less, and more data tells more causes apart.
BATCH_STEPS = 4096
BATCH_SHARE = 1 / 4  # of the recording's budget, that may wait for a batch to fill
# A stage counts as examined only if one of these was compared. In the other stages, any comparison will do.
MAIN_EVIDENCE: dict[Stage, tuple[type, ...]] = {
    "targets": (Rollout, Targets, Transitions, Formula, Advantages),
    "update": (PolicyGradient, ActorObjective, CriticFit, Imitation),
}
NEWS_GROWTH = 1.25  # Evidence that is held gives no finding as it comes, so so much more of it counts as news.
CRASHED = "rldiag crashed while checking it"


def _is_main(check: Check) -> bool:
    # A network has inputs even where there is no env.
    return check.kind in MAIN_EVIDENCE.get(check.stage, (check.kind,)) and check.kind is not Inputs


class Engine(Feed):
    """Runs the checks on one learner. It adds that learner to `recording`, and offers it each piece to keep."""

    def __init__(self, recording: Recording, subject: str = "") -> None:
        super().__init__(recording.budget_bytes)
        self.subject, self._recording, self.learner = subject, recording, LearnerRecord(self.outcome)
        self.players = recording.players
        self._ledger = Ledger(self.seen, self.remarks)
        self._examiners = {
            check: check.examine() if isinstance(check.examine, type) else check.examine for check in all_checks()
        }
        self._fed: dict[type, list[Check]] = {}  # the kinds that have come, and their checks
        self._held: dict[Check, dict[int, Any]] = defaultdict(dict)  # by place in the order of arrival
        self._compared: set[Check] = set()
        self._finders: dict[Check, set[str]] = defaultdict(set)  # the codes that each was the first to find
        self._failed: dict[Check, str] = {}  # the part of `_crashes` that each is
        self._health: HealthLog | None = None
        self._pieces = self._held_steps = self._held_bytes = 0
        self._news_at = 0.0  # a count of pieces
        recording.learners.append(self.learner)  # Last, so that an interrupt leaves none half made.

    def withdraw(self) -> None:
        self._recording.learners.remove(self.learner)

    def add(self, evidence: Any) -> None:
        """Give a piece of evidence to each check on its kind, or hold it for those that take lists."""
        if isinstance(evidence, HealthLog):  # No check takes it, as it has no bearing on the verdict.
            self._health = evidence
            return
        kind, place = type(evidence), self._pieces
        self._pieces += 1
        if place >= self._news_at:
            self._news_at = place * NEWS_GROWTH
            self.has_news()
        if kind not in self._fed:
            self._fed[kind] = [check for check in self._examiners if check.kind is kind]
        if kind in KEEP_FIRST:
            self._recording.keep(self.learner, place, evidence, exhibit=False)
        for check in self._fed[kind]:
            if check.takes == "each":
                self._run(check, {place: evidence}, self._ledger)
                continue
            self._held[check][place] = evidence
            self._held_steps += evidence.rewards.size if kind is Rollout else 1
            if isinstance(evidence, Rollout | Decision):
                self._held_bytes += size_in_bytes(evidence)
        if self._held_steps >= BATCH_STEPS or self._held_bytes >= self.budget_bytes * BATCH_SHARE:
            self.catch_up()

    def catch_up(self) -> None:
        self._held_steps = self._held_bytes = 0
        for check in [check for check in self._held if check.takes == "batches"]:
            self._run(check, self._held.pop(check), self._ledger)

    def _run(self, check: Check, pieces: dict[int, Any], ledger: Ledger) -> None:
        """Run one check on some pieces, and have the recording keep those that show a new fault."""
        batch, comparisons, known = list(pieces.values()), ledger.comparisons, len(ledger.sightings)
        own_location = getattr(batch[0], "location", None) if check.takes == "each" else None
        ledger.location, ledger.players, ledger.clock = own_location or self.location, self.players, self.clock
        try:
            exhibits = self._examiners[check](batch[0] if check.takes == "each" else batch, ledger)
        except Exception as error:
            self._failed[check] = f"{check.examine.__module__}.{check.examine.__name__}"
            self.crashed(self._failed[check], error)
            return
        if ledger.comparisons > comparisons:
            self._compared.add(check)
        if len(ledger.sightings) > known:
            if ledger is self._ledger:
                self.has_news()
            self._finders[check].update(list(ledger.sightings)[known:])
            for place, piece in pieces.items():
                if exhibits is None or any(piece is exhibit for exhibit in exhibits):
                    self._recording.keep(self.learner, place, piece, exhibit=True)

    def preview(self) -> Outcome:
        """Draw up the verdict so far on a copy, so that looking, however often, can't change the final one."""
        twin = copy(self)
        twin._recording, twin.learner, twin.with_news = Recording(0), LearnerRecord(Outcome), {}
        twin._ledger = deepcopy(self._ledger)
        twin._finders = defaultdict(set, {check: set(codes) for check, codes in self._finders.items()})
        twin._held = defaultdict(dict, {check: dict(pieces) for check, pieces in self._held.items()})
        twin._compared, twin._fed = set(self._compared), dict(self._fed)
        twin._failed, twin._crashes = dict(self._failed), dict(self._crashes)
        twin.remarks, twin._ledger.is_midway = twin._ledger.remarks, True
        twin._examiners = self._examiners | {check: deepcopy(self._examiners[check]) for check in self._held}
        for evidence in self.interim:
            twin.add(evidence)
        return twin.outcome()

    def outcome(self) -> Outcome:
        """Draw up the verdict so far. Feeding can go on afterwards."""
        ledger = self._closed_ledger()
        listed = [check for check in self._examiners if check.kind in self._fed or check.kind in ledger.absences]
        spoiled = self._spoiled(listed)
        findings = [with_agents(finding, self.agents) for finding in ledger.findings()]
        crashed = self._crashed(spoiled, findings)

        # Where several checks serve one code, the reason is that of the one that came nearest to examining it.
        by_nearness = sorted(listed, key=lambda check: self._nearness(check, ledger))
        skips = [(check, skip) for check in by_nearness for skip in self._skips(check, ledger)]
        skip_by_code = {skip.code: skip for _, skip in skips}
        for finding in findings:
            for code in finding.alternatives:
                skip_by_code[code] = Skipped(code, f"this data can't tell it from {finding.code}")
                ledger.chances[code] = 0

        taken = {finding.code for finding in findings} | {crash.code for crash in crashed}
        codes = list(dict.fromkeys(fault.code for check in listed for fault in check.faults if fault.code not in taken))
        not_examined = self._not_examined(ledger, skips, spoiled)
        outcome = Outcome(
            findings=findings,
            passed=[
                Passed(code, ledger.chances[code], ledger.faults[code].unit) for code in codes if ledger.chances[code]
            ],
            skipped=[skip_by_code[code] for code in codes if not ledger.chances[code]],
            crashed=crashed,
            seen=dict(ledger.seen),
            remarks=list(dict.fromkeys(ledger.remarks)),
            subject=self.subject,
            not_examined=not_examined,
            unverified=self._unverified(not_examined, ledger) or next(iter(ledger.unread), ""),
            recovered=ledger.recovered | ledger.coefficients,
            equations=in_order(ledger.equations.values()),
            idle=self.idle and not (findings or crashed),
        )
        if self._health is not None:
            with suppress(Exception):  # Nor may a fault in reading the measurements have any.
                outcome.health = health.table_of(self._health)
                outcome.standouts = health.standouts_of(self._health, outcome.health, findings)
        return outcome

    def _closed_ledger(self) -> Ledger:
        """A copy of the ledger with the checks on all of a kind run too. What comes next can still change those."""
        self.catch_up()
        ledger = deepcopy(self._ledger)
        ledger.absences, ledger.is_jax = self._absences | ledger.absences, self.is_jax
        for check, pieces in self._held.items():
            self._run(check, pieces, ledger)
        ledger.set_effects_aside()
        return ledger

    def _spoiled(self, listed: list[Check]) -> dict[Check, str]:
        """The checks that crashed, or whose source did, each with the part of `_crashes` that did it."""
        spoiled: dict[Check, str] = {}
        for part, (_, _, kinds) in self._crashes.items():
            spoiled |= {check: part for check in listed if check.kind in kinds}
        return spoiled | self._failed

    def _not_examined(
        self, ledger: Ledger, skips: list[tuple[Check, Skipped]], spoiled: dict[Check, str]
    ) -> dict[Stage, str]:
        """The stages whose main comparison wasn't made, and in which nothing was found either; each with why."""
        rulings = self.disclaimed | ledger.stage_rulings
        disclaimed = {stage: reason for stage, reason in rulings.items() if reason is not None}
        examined = {check.stage for check in self._compared - spoiled.keys() if _is_main(check)} - disclaimed.keys()
        examined -= {check.stage for check in spoiled if check.kind in MAIN_EVIDENCE.get(check.stage, ())}
        examined |= {check.stage for check in self._finders if self._finders[check] & ledger.failing_codes}
        # Where the learner's rows couldn't be read, that is the reason for their storage too.
        rows = MAIN_EVIDENCE["targets"]

        def weight(pair: tuple[Check, Skipped]) -> tuple[bool, ...]:
            check, skip = pair
            return skip.applies, _is_main(check), check.kind in rows, skip.code == "objective-reversed"

        by_weight = sorted(skips, key=weight)
        reasons = {check.stage: skip.reason for check, skip in by_weight}
        reasons |= {check.stage: CRASHED for check in spoiled} | disclaimed
        # A fault of the targets may first show in another stage. It was found, so they were examined, if only in part.
        of_targets = {fault.code for check in self._examiners if check.stage == "targets" for fault in check.faults}
        if "targets" not in examined and of_targets & ledger.failing_codes:
            examined.add("targets")
            if "targets" in self.required:  # To ignore that finding must still give no OK.
                ledger.unread.append(f"the rest of the targets weren't checked: {reasons.get('targets', '')}")
        return {stage: reasons.get(stage, self.out_of_scope) for stage in STAGES if stage not in examined}

    def _unverified(self, not_examined: dict[Stage, str], ledger: Ledger) -> str:
        """Why the verdict can't be OK, if none of the required stages was examined."""
        required = [stage for stage in self.required if stage not in ledger.needless]
        if required and all(stage in not_examined for stage in required):
            return not_examined[required[0]]
        return ""

    def _nearness(self, check: Check, ledger: Ledger) -> tuple[bool, ...]:
        """How near the check came to examining something, as a key to sort by."""
        applies, _ = ledger.absences.get(check.kind, (True, ""))
        return check.kind in self._fed, applies, check.stage in self.required[:1], check.kind in (Rollout, Targets)

    def _skips(self, check: Check, ledger: Ledger) -> list[Skipped]:
        """For each of the check's codes, the reason to give should it have examined nothing."""
        if check.kind not in self._fed:
            applies, reason = ledger.absences[check.kind]
            return [Skipped(fault.code, reason, applies) for fault in check.faults]
        return [
            ledger.skips.get(fault.code) or Skipped(fault.code, reason or f"there were no {fault.unit} to examine")
            for fault, reason in check.faults.items()
        ]

    def _crashed(self, spoiled: dict[Check, str], findings: list[Finding]) -> list[Crashed]:
        """An entry for each code that a crash left unjudged; or, if it left none, one for the part that raised."""
        taken, entries = {finding.code for finding in findings}, []
        for part, (error, trace, _) in self._crashes.items():
            faults = (fault for check, cause in spoiled.items() if cause == part for fault in check.faults)
            codes = list(dict.fromkeys(fault.code for fault in faults if fault.code not in taken))
            taken.update(codes)
            entries += [Crashed(code, error, trace) for code in codes or [part]]
        return entries
