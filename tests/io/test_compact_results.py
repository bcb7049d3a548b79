import numpy as np
import pytest
import xarray as xr
from scipy.spatial import KDTree

import kbfilter as kb
from kbfilter.embeddings.mixture import Mixture
from kbfilter.io.rounding import rounded_mixture


def test_a_saved_result_is_small_and_its_density_whole(growth, tmp_path):
    model, test = growth
    posterior = model.filter(test.observations, test.controls)
    posterior.save(tmp_path / "long.nc")
    posterior.isel(time=slice(100)).save(tmp_path / "short.nc")
    growth_in_bytes = (tmp_path / "long.nc").stat().st_size - (tmp_path / "short.nc").stat().st_size
    assert growth_in_bytes / (len(posterior) - 100) < 700
    loaded = kb.load(tmp_path / "long.nc")
    for path in (test.states, test.states + 15):  # the second is far out in the tails
        np.testing.assert_allclose(loaded.log_density(path), posterior.log_density(path), atol=1e-3)
    np.testing.assert_allclose(loaded.mean(), posterior.mean(), atol=1e-5)
    assert len(loaded.embedding(3).points) > 100


def test_rounding_keeps_a_thin_density_that_is_far_from_the_origin():
    covariance = 1e-8 * np.array([[1, 1 - 1e-9], [1 - 1e-9, 1]])
    mixture = Mixture(np.ones((1, 1)), np.array([[[1000.123456789, -np.pi]]]), covariance[None, None])
    points = mixture.quadrature(64)
    np.testing.assert_allclose(rounded_mixture(mixture).log_density(points), mixture.log_density(points), atol=1e-3)


@pytest.mark.parametrize(("rule", "atoms", "rows"), [("analogue", None, 300), ("residual", 300, 2)])
def test_component_means_are_not_training_states(rule, atoms, rows, tmp_path):
    rng = np.random.default_rng(0)

    def route(count):
        along = rng.uniform(0, 6) + np.cumsum(rng.uniform(0.03, 0.07, count))
        places = rng.normal(np.c_[100 * np.sin(along), 60 * np.sin(2 * along)], 0.05)
        return places, rng.normal(places, 0.1)  # so sharp that one atom often takes all the weight

    places, fixes = route(300)
    model = kb.KernelBayesFilter(rule, atoms=atoms, rng=0).fit(places, fixes)
    fleet = xr.DataArray([route(rows)[1] for _ in range(300 // rows)], dims=("track", "time", "channel"))
    model.filter(fleet).save(tmp_path / "result.nc")
    saved = xr.load_dataset(tmp_path / "result.nc")
    means = (saved["component_mean"] * saved["state_scale"] + saved["state_centre"]).values.reshape(-1, 2)
    assert KDTree(means).query(places)[0].min() > 1e-3
