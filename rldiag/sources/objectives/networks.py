"""Keep track of the networks that a learner trains, and of whether the loss of each has been read."""

from dataclasses import dataclass, field, replace

from rldiag.evidence.objectives import CriticFit, Imitation, LossPart, TrainedNetwork
from rldiag.sources.objectives.study import LossStudy
from rldiag.sources.torch.nodes import NetworkLayer
from rldiag.sources.updates.torch_targets import TorchTargets
from rldiag.sources.updates.weights import WeightReader


@dataclass
class NetworkStanding:
    """What is known of one trained last layer."""

    network: TrainedNetwork
    kinds: set[type] = field(default_factory=set)  # of the readings about it


class NetworkBook:
    """The standing of each of a learner's trained last layers."""

    def __init__(self, targets: TorchTargets, weights: WeightReader) -> None:
        self._targets, self._weights = targets, weights
        self._standings: dict[NetworkLayer, NetworkStanding] = {}

    def note_study(self, study: LossStudy) -> None:
        """Enter the layers that a loss trains."""
        for layer in study.notes.trained:
            network = self._standing(layer).network
            network.role = "policy" if layer in study.notes.policies else network.role
            network.meets_no_data |= layer in study.notes.without_data
            network.why_unread = network.why_unread or study.failure

    def note_reading(self, reading: LossPart, layers: set[NetworkLayer], why_unread: str) -> None:
        """Enter a term that trains these layers. It counts as read unless there is a reason `why_unread`."""
        for layer in layers:
            standing = self._standing(layer)
            standing.kinds.add(type(reading))
            standing.network.is_read |= not why_unread
            standing.network.why_unread = why_unread or standing.network.why_unread

    def fitted(self) -> set[NetworkLayer]:
        """The last layers that some loss fits to a target."""
        studied = {layer for layer, standing in self._standings.items() if CriticFit in standing.kinds}
        return studied | self._targets.values.layers.keys()

    def only_imitate(self, layers: set[NetworkLayer]) -> bool:
        """Whether nothing but imitation trains them."""
        return all(self._standing(layer).kinds == {Imitation} for layer in layers)

    def act(self, layers: set[NetworkLayer]) -> bool:
        """Whether any of them chooses the env's actions."""
        acting = {id(weight) for weight, _ in self._weights.policy_heads()}
        return any(id(weight) in acting for layer in layers for weight in layer.weights)

    def listed(self) -> list[TrainedNetwork]:
        """Each trained last layer; and each that chooses actions and is stepped, though no loss ends in it."""
        if not self._standings:
            return []
        networks: list[TrainedNetwork] = []
        seen: set[int] = set()
        for layer, standing in self._standings.items():
            seen.update(map(id, layer.weights))
            is_critic = layer in self._targets.values.layers
            role = "policy" if self.act({layer}) and not is_critic else standing.network.role
            role = "critic" if layer in self._targets.values.unfitted else role
            if role != "other" or standing.kinds or not self._is_part_of_another(layer):
                networks.append(replace(standing.network, role=role))
        for layer in self._targets.values.unfitted - self._standings.keys():
            if all(map(self._weights.is_starved, layer.weights)):
                networks.append(TrainedNetwork("critic", layer.site.location(), is_read=False, meets_no_data=True))
        heads = self._weights.policy_heads()
        # A compiled policy counts as one layer while it acts, so any of its weights may show that its loss was seen.
        unseen = {one.location for _, one in heads if one.stepped}
        unseen -= {one.location for weight, one in heads if id(weight) in seen}
        return networks + [TrainedNetwork("policy", location, is_read=False) for location in unseen]

    def _standing(self, layer: NetworkLayer) -> NetworkStanding:
        if layer not in self._standings:
            self._standings[layer] = NetworkStanding(TrainedNetwork("other", layer.site.location(), is_read=False))
        return self._standings[layer]

    def _is_part_of_another(self, layer: NetworkLayer) -> bool:
        """Whether it shares its weights with a layer that was read, as a critic does that an actor's loss calls."""
        own = {weight.data_ptr() for weight in layer.weights}
        others = (other for other, standing in self._standings.items() if standing.kinds)
        return any(weight.data_ptr() in own for other in others for weight in other.weights)
