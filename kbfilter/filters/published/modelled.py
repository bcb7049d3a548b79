"""Sum rules for the published filters when the user knows the motion."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kbfilter.core.arrays import Array, row_key
from kbfilter.core.tags import stored
from kbfilter.embeddings.belief import Belief
from kbfilter.embeddings.kernels import GaussianKernel
from kbfilter.filters.published.atoms import OnTrainingAtoms, TrainingAtoms
from kbfilter.models.given import GivenMotion

HERD = 48
DRAWS_EACH = 8


@stored("model-sum-rule")
@dataclass(frozen=True)
class ModelSumRule(OnTrainingAtoms):
    """For a known function plus Gaussian noise, the predicted embedding has a closed form (Nishiyama et al. 2020)."""

    atoms: TrainingAtoms
    motion: GivenMotion

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        near = self._near(control, row) if len(control) else self._near_uncontrolled
        return self.atoms.believe(self.atoms.expressed(belief.weights @ near @ self.atoms.features.whitener))

    def backward(self, before: Belief, predicted: Belief, later: Array, control: Array, elapsed: float) -> Array:
        near, whitener = (
            self._near(control, 0) if len(control) else self._near_uncontrolled,
            self.atoms.features.whitener,
        )
        return self.atoms.backward(before, predicted, later, lambda function: near @ (whitener @ function))

    def without(self, fold: int) -> "ModelSumRule":
        return replace(self, atoms=self.atoms.without(fold))

    def _near(self, control: Array, row: int) -> Array:
        """The expected kernel (atom, landmark) of where each atom goes."""
        features, covariance = self.atoms.features, self.motion.covariance
        assert isinstance(features.kernel, GaussianKernel) and covariance is not None
        centres = self.motion.centres(self.atoms.points, control, np.random.default_rng(row))
        return features.kernel.blurred(centres.T, features.landmarks, covariance)

    @cached_property
    def _near_uncontrolled(self) -> Array:
        return self._near(np.zeros(0), 0)


@stored("herded-sum-rule")
@dataclass(frozen=True)
class HerdedSumRule(ModelSumRule):
    """The kernel Monte Carlo filter (Kanagawa et al. 2016): herd points from the posterior, and simulate each."""

    seed: int

    def predict(self, belief: Belief, control: Array, elapsed: float, row: int) -> Belief:
        herded = np.repeat(herd(self.atoms.own_features, belief.weights, HERD), DRAWS_EACH)
        moved = self.motion.move(self.atoms.points[:, herded], control, elapsed, row_key(self.seed, row))[0]
        features = self.atoms.features
        mean = features.kernel(moved.T, features.landmarks).mean(0) @ features.whitener
        return self.atoms.believe(self.atoms.expressed(mean))

    def _near(self, control: Array, row: int) -> Array:
        """For the smoother: from a few draws of every atom's move."""
        features = self.atoms.features
        moves = (self.motion.move(self.atoms.points, control, 1.0, key)[0] for key in range(DRAWS_EACH // 2))
        return np.asarray(np.mean([features.kernel(moved.T, features.landmarks) for moved in moves], 0))


def herd(features: Array, weights: Array, count: int) -> Array:
    """Atoms whose plain average is close to the weighted embedding, chosen greedily from the heaviest."""
    pool = np.argsort(-weights)[: 4 * count]
    target, gram = features[pool] @ (weights @ features), features[pool] @ features[pool].T
    crowding, chosen = gram.diagonal() / 2, []
    for done in range(1, count + 1):
        chosen.append((target - crowding / done).argmax())
        crowding = crowding + gram[chosen[-1]]
    return np.asarray(pool[chosen])
