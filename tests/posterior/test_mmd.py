"""The MMD between posteriors, against sums over their densities on a grid."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from references import wander

import kbfilter as kb


def posterior(seed, size=1, shift=0.0, scale=1.0, steps=2, **options):
    """Two modes at each step, with correlated coordinates."""
    rng = np.random.default_rng(seed)
    clouds = rng.normal(0, 0.4, (steps, 300, size)).cumsum(2) + rng.choice([-1, 1], (steps, 300, 1))
    points = shift + scale * clouds
    return kb.recover([kb.Embedding(abs(own) if "bounds" in options else own) for own in points], **options)


def on_grid(first, second, kernel, edges):
    """The midpoint rule for the double integral of (p − q)(x) k(x, y) (p − q)(y)."""
    middles = [(line[1:] + line[:-1]) / 2 for line in edges]
    points = np.stack(np.meshgrid(*middles), -1).reshape(-1, len(edges))
    cell = np.prod([line[1] - line[0] for line in edges])
    masses = (first.density(points) - second.density(points)).to_numpy() * cell
    return np.sqrt(np.vecdot(masses @ kernel(points, points), masses))


def cauchy(a, b):
    return 1 / (1 + (a - b.T) ** 2)


def test_a_gaussian_kernel_is_exact_in_the_users_units():
    first = posterior(0, 2, scale=np.array([1, 100]))
    second = posterior(1, 2, shift=np.array([0.5, 30]), scale=np.array([1.3, 80]))
    kernel = kb.GaussianKernel([0.8, 150])
    found = first.mmd(second, kernel)
    assert found.dims == ("time",)
    edges = [np.linspace(-5, 5, 51), np.linspace(-500, 500, 51)]
    np.testing.assert_allclose(found, on_grid(first, second, kernel, edges), rtol=1e-4)


@pytest.mark.parametrize("kernel", [kb.LaplaceKernel(0.7), kb.MaternKernel(2.0), cauchy])
def test_other_kernels_are_integrated(kernel):
    first, second = posterior(0), posterior(1, shift=0.6)
    expected = on_grid(first, second, kernel, [np.linspace(-5, 5, 801)])
    np.testing.assert_allclose(first.mmd(second, kernel), expected, atol=0.005)


def test_mass_stays_within_its_bounds():
    first, second = (posterior(seed, shift=seed, bounds={0: (0, None)}) for seed in (0, 1))
    kernel = kb.GaussianKernel(0.5)
    expected = on_grid(first, second, kernel, [np.linspace(0, 5, 801)])
    np.testing.assert_allclose(first.mmd(second, kernel), expected, atol=0.005)


def test_angles_meet_across_the_seam_whichever_turn_they_are_given_in():
    first = posterior(0, shift=-10, scale=5, periodic={0: 360})
    second = posterior(1, shift=345, scale=5, periodic={0: 360})
    expected = on_grid(first, second, kb.GaussianKernel(20, period=360), [np.linspace(0, 360, 721)])
    np.testing.assert_allclose(first.mmd(second, kb.GaussianKernel(20)), expected, atol=0.005)
    assert (first.mmd(second) < 0.3).all()
    with pytest.raises(kb.InputError, match="period"):
        first.mmd(second, kb.GaussianKernel(20, period=24))


@pytest.mark.parametrize("options", [{}, {"periodic": {0: 7}}, {"bounds": {0: (0, None)}}])
def test_it_is_symmetric_and_zero_against_itself(options):
    first, second = posterior(0, 2, **options), posterior(1, 2, scale=2, **options)
    assert (first.mmd(second) > 0.1).all()
    xr.testing.assert_allclose(first.mmd(second), second.mmd(first))
    np.testing.assert_allclose(first.mmd(first), 0, atol=1e-7)


def test_states_and_times_are_matched_by_label():
    times = pd.date_range("2026-01-01", periods=3, tz="Europe/Paris")
    first = posterior(0, 2, steps=3, states=["a", "b"], time=times)
    second = posterior(1, 2, shift=np.array([1, 0]), steps=3, states=["a", "b"], time=times.tz_convert("UTC"))
    kernel = kb.GaussianKernel([0.5, 2])
    shuffled = second.marginal("b", "a").isel(time=[2, 0, 1])
    xr.testing.assert_allclose(first.mmd(shuffled, kernel), first.mmd(second, kernel))
    assert len(first.isel(time=[]).mmd(second.isel(time=[]), kernel)) == 0


def test_tracks_rules_and_files_can_be_compared(tmp_path):
    ours, published = (kb.KernelBayesFilter(rule, rng=0).fit(*wander(300, 0)) for rule in ("gaussian", "iw"))
    readings = xr.DataArray(np.reshape(wander(20, 1)[1], (2, 10)), {"track": ["a", "b"]}, ("track", "time"))
    first, second = ours.filter(readings), published.filter(readings)
    second.save(tmp_path / "result.nc")
    found = first.mmd(kb.load(tmp_path / "result.nc").isel(track=[1, 0]))
    assert found.dims == ("track", "time")
    np.testing.assert_allclose(found.sel(track="b"), first.sel(track="b").mmd(second.sel(track="b")), atol=0.01)
    with pytest.raises(kb.InputError, match="only one of the posteriors has tracks"):
        first.mmd(second.sel(track="a"))


def test_classes_are_compared_by_their_probabilities(tmp_path):
    codes = np.arange(200) // 10 % 2
    readings = np.random.default_rng(0).normal(codes, 0.7)

    def filtered(labels, rows):
        states = pd.DataFrame({"pump": np.array(labels)[codes]})
        return kb.KernelBayesFilter("chain", discrete=["pump"], rng=0).fit(states, readings).filter(rows)

    first, second = filtered(["off", "on"], readings[:8]), filtered(["off", "on"], readings[8:16])
    second.save(tmp_path / "result.nc")
    found = first.mmd(kb.load(tmp_path / "result.nc"), kb.GaussianKernel(0.1))
    gaps = first.class_probabilities() - second.class_probabilities()
    np.testing.assert_allclose(found, np.linalg.norm(gaps, axis=1), atol=1e-4)
    with pytest.raises(kb.InputError, match="same classes"):
        first.mmd(filtered(["on", "stuck"], readings[:8]))


@pytest.mark.parametrize(
    ("options", "kernel", "message"),
    [
        ({"states": ["depth"]}, None, "same states"),
        ({"time": [0, 5]}, None, "same time labels"),
        ({"steps": 3}, None, "only one has 2"),
        ({"time": pd.date_range("2026-01-01", periods=2)}, None, "same time labels"),
        ({"time": [0, 0]}, None, "repeat"),
        ({"periodic": {0: 360}}, None, "angle"),
        ({}, kb.GaussianKernel([1, 2]), "does not suit"),
        ({}, kb.GaussianKernel, "instance"),
        ({}, lambda a, b: abs(a - b.T), "positive definite"),
    ],
)
def test_what_cannot_be_compared_is_refused(options, kernel, message):
    with pytest.raises(kb.InputError, match=message):
        posterior(0).mmd(posterior(1, **options), kernel)


def test_the_other_must_be_a_posterior():
    with pytest.raises(kb.InputError, match="another Posterior"):
        posterior(0).mmd(posterior(0).embedding(0))
