"""What torch's tape tells the reader of targets: the critics' values, the agents' batches and the target networks."""

from collections.abc import Hashable, Iterable
from types import FrameType

from rldiag.evidence.feed import Feed
from rldiag.infer.agent_rollouts import UpdatePart
from rldiag.infer.critics import NetworkOutput
from rldiag.infer.history import StepRows
from rldiag.infer.loss_terms import LossTerm
from rldiag.infer.variables import Variables
from rldiag.sources.agents.reader import AgentReader
from rldiag.sources.torch.modules import unseen
from rldiag.sources.torch.nodes import Node, layers_behind
from rldiag.sources.torch.tape import Tape
from rldiag.sources.updates.step_log import StepLog
from rldiag.sources.updates.target_networks import TargetNetworkReader
from rldiag.sources.updates.targets import TargetReader
from rldiag.sources.updates.values import CriticReader

RECENT_NODES = 4096  # whose plain numbers may be the update's gamma and lambda


class TorchTargets(TargetReader):
    """Reads the targets of a torch learner."""

    def __init__(
        self,
        feed: Feed,
        log: StepLog,
        tape: Tape,
        networks: TargetNetworkReader,
        gives_targets: bool,
        outside: FrameType | None,
    ) -> None:
        super().__init__(feed, log, gives_targets, outside)
        self._tape, self._networks = tape, networks
        self.values, self.agents = CriticReader(tape), AgentReader(feed, log, tape)
        self.samples.steps_for = self.agents.sampled_steps
        self._final_values: list[NetworkOutput] = []  # of the update under way

    def after_update(self) -> int:
        steps = super().after_update()
        self._final_values = []
        return steps

    @property
    def _has_critic(self) -> bool:
        return bool(self.values.layers)

    def _value_final_observations(self, steps: StepRows) -> None:
        if self._log.observations.has_forms:  # The critic takes a form of the program's own, and not the raw one.
            return
        for observations in self._final_observations(steps):
            with unseen():
                self._final_values += self.values.replay_on(observations)

    def _search_variables(self, largest: int) -> Variables:
        with unseen():
            return super()._search_variables(largest)

    def _parts_of(self, terms: list[LossTerm], steps: StepRows) -> Iterable[UpdatePart]:
        whole = UpdatePart(terms, steps, self.values.outputs(self._tape.nodes), self._final_values)
        return self.agents.parts_of(whole, self.values.outputs, self._variables)

    def _plain_numbers(self) -> Iterable[float]:
        return (float(number) for node in self._tape.nodes[-RECENT_NODES:] for number in node.scalars)

    def _note_critic(self, head: Hashable) -> None:
        self.values.used(head)

    def _note_bootstrap(self, node: Node) -> None:
        """Follow the last layer of the bootstrap's critic, and of an actor that gives it its action."""
        layers = layers_behind([node], node.clock)
        lasts = [layer for layer in layers if layer is node.layer or layer.width <= self._tape.widest_output]
        self._networks.bootstrap_from({layer: layer.site.location() for layer in lasts})
