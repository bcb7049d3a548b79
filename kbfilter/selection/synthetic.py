"""Runs to score candidates on, made by walking among unordered examples with the given motion."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from kbfilter.embeddings.belief import Rows
from kbfilter.embeddings.space import lift
from kbfilter.models.examples import BLOCKS, Examples
from kbfilter.models.given import GivenMotion
from kbfilter.regression.ridge import FOLDS

LENGTH = 60


def synthetic_runs(examples: Examples, motion: GivenMotion) -> Examples:
    """One run for each block. A step visits the example of that block's fold that is nearest to where it went."""
    rng, space, visited = np.random.default_rng(0), examples.space, []
    usual = motion.usual_controls if len(motion.usual_controls) else np.zeros((1, motion.control_space.size))
    controls = rng.choice(usual, BLOCKS * LENGTH).astype(np.float32)
    for block in range(BLOCKS):
        own = examples.known[examples.folds[examples.known] == block % FOLDS]
        own = own if len(own) else examples.known
        tree, point = KDTree(lift(examples.states[own].T, space.angles).T), examples.states[rng.choice(own), :, None]
        for row in range(block * LENGTH, (block + 1) * LENGTH):
            point = space.fold(motion.move(point, controls[row], 1.0, row)[0].T).T
            visited.append(own[tree.query(lift(point, space.angles)[:, 0])[1]])
    numbers = np.arange(len(visited))
    rows = Rows(examples.rows.observations[visited], controls, np.where(numbers % LENGTH, 1.0, np.inf), numbers)
    return replace(examples, states=examples.states[visited], rows=rows)
