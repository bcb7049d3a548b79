"""A filter from outside the package, through the public protocol alone."""

from dataclasses import dataclass

import numpy as np
import pytest
from references import wander

import kbfilter as kb
from kbfilter.selection.families import FAMILIES


@dataclass(frozen=True)
class Echo(kb.Recursive):
    """Believes the last reading."""

    variance: float

    def first(self, prior):
        return kb.Belief(np.zeros((1, 1)), np.ones(1), covariances=np.ones((1, 1, 1)))

    def predict(self, belief, control, elapsed, row):
        return belief

    def update(self, belief, reading):
        return kb.Belief(reading[:, None], np.ones(1), covariances=np.full((1, 1, 1), self.variance)), 0.0


kb.stored("echo")(Echo)


class Echoes(kb.Family):
    rules = ("echo",)

    def starts(self):
        return [4.0]

    def neighbours(self, variance):
        return [variance / 4]

    def build(self, variance):
        return Echo(variance)


STATES, READINGS = wander(600, 0)


def test_one_line_registers_a_filter_that_fits_filters_saves_and_loads(tmp_path):
    FAMILIES.append(Echoes)
    try:
        model = kb.KernelBayesFilter("echo", rng=0).fit(STATES, READINGS)
    finally:
        FAMILIES.remove(Echoes)
    assert len(model.candidates_) > 2 and model.candidates_["nll"].notna().all()
    tracker = model.start()
    tracker.extend(READINGS[:10])
    tracker.save(tmp_path / "tracker.nc")
    rescaled = (READINGS[10:20] - READINGS.mean()) / READINGS.std() * STATES.std() + STATES.mean()
    np.testing.assert_allclose(
        kb.load(tmp_path / "tracker.nc").extend(READINGS[10:20]).mean()[:, 0], rescaled, atol=1e-5
    )


def test_a_renamed_class_opens_the_same_file(tmp_path):
    model = kb.KernelBayesFilter(Echoes, rng=0).fit(STATES, READINGS)
    model.save(tmp_path / "model.nc")
    renamed = kb.stored("echo")(type("Renamed", (Echo,), {}))
    loaded = kb.load(tmp_path / "model.nc")
    kb.stored("echo")(Echo)
    assert type(loaded.fitted.ensemble.lead) is renamed
    np.testing.assert_array_equal(loaded.filter(READINGS).std(), model.filter(READINGS).std())


def test_what_a_filter_cannot_do_is_refused_by_name():
    model = kb.KernelBayesFilter(Echoes, rng=0).fit(STATES, READINGS)
    for call in (model.smooth, model.sample_paths, model.most_probable_path):
        with pytest.raises(kb.InputError, match="no backward pass"):
            call(READINGS[:5])
