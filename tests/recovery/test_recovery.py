import numpy as np
import pytest
import xarray as xr
from scipy import integrate, stats

import kbfilter as kb


def recovered(points, weights=None, **declared):
    return kb.recover([kb.Embedding(points, weights)], **declared)


def lumpy(seed, size):
    """A few skewed, tilted lumps with some negative weights."""
    rng = np.random.default_rng(seed)
    lumps = [
        rng.normal(0, 4, size) + rng.gamma(6, 0.4, (300, size)) @ rng.normal(0, 0.6, (size, size)) for _ in range(3)
    ]
    return np.concatenate([lump + rng.normal(0, 0.3, lump.shape) for lump in lumps]), rng.normal(1, 0.7, 900)


def mass_of(grid):
    for dim in grid.dims[1:]:
        grid = grid.integrate(dim)
    return grid.item()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "declared", [{}, {"bounds": {0: (-3, 4)}}, {"periodic": {1: 9}}, {"bounds": {0: (0, None)}, "periodic": {1: 9}}]
)
def test_everything_belongs_to_one_valid_density(seed, declared):
    posterior = recovered(*lumpy(seed, 2), **declared)
    grid = posterior.grid(400)
    assert grid.min() >= 0
    assert mass_of(grid) == pytest.approx(1, abs=6e-3)
    assert posterior.probability().item() == pytest.approx(1, abs=1e-4)
    assert posterior.density(posterior.map()[0]).item() >= 0.99 * grid.max()

    samples = posterior.sample(100_000, rng=0).to_numpy()[0]
    assert np.isfinite(posterior.isel(time=np.zeros(200, int)).log_density(samples[:200])).all()
    spread = samples[:, 0].std()
    assert posterior.mean()[0, 0] == pytest.approx(samples[:, 0].mean(), abs=0.02 * spread)
    assert posterior.std()[0, 0] == pytest.approx(spread, rel=0.015)
    assert posterior.cdf([1.0, 0.0])[0, 0] == pytest.approx((samples[:, 0] < 1).mean(), abs=6e-3)
    assert (samples[:, 0] < posterior.quantile(0.3)[0, 0].item()).mean() == pytest.approx(0.3, abs=6e-3)
    logs = np.log(posterior.density(samples).to_numpy()[0])
    assert posterior.entropy().item() == pytest.approx(-logs.mean(), abs=0.025)
    assert (logs > np.log(posterior.highest_density_region(0.8)["threshold"].item())).mean() == pytest.approx(
        0.8, abs=0.01
    )

    boxes = {kind: posterior.credible_box(0.9, kind)[0] for kind in ("equal", "smallest")}
    for box in boxes.values():
        low, high = box.to_numpy().T
        above = samples - low
        above[:, 1] %= 9 if "periodic" in declared else np.inf
        assert ((above >= 0) & (above <= high - low)).all(1).mean() == pytest.approx(0.9, abs=5e-3)
        assert posterior.probability(low, high).item() == pytest.approx(box["box_mass"].item(), abs=2e-3)
    assert boxes["smallest"].diff("ci_bound").prod() <= boxes["equal"].diff("ci_bound").prod()


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_boxes_are_nested_and_units_do_not_matter(size):
    points, weights = lumpy(size, size)
    posterior = recovered(points, weights)
    boxes = np.array([posterior.credible_box(level)[0] for level in (0.1, 0.5, 0.9, 0.99)])
    assert (np.diff(boxes[..., 0], axis=0) < 0).all() and (np.diff(boxes[..., 1], axis=0) > 0).all()
    scale, shift = 1000.0 ** np.arange(-1, size - 1), 4_864_900.0
    other = recovered(points * scale + shift, weights)
    np.testing.assert_allclose((other.credible_box(0.9)[0] - shift) / scale[:, None], boxes[2], atol=2e-3)
    np.testing.assert_allclose(
        other.density(points[:9] * scale + shift) * scale.prod(), posterior.density(points[:9]), rtol=5e-3
    )


def test_moments_match_quadrature():
    posterior = recovered(*lumpy(0, 2))
    grid = posterior.grid({"x0": np.linspace(-40, 40, 900), "x1": np.linspace(-40, 40, 900)})
    gap = grid["x0"] - mass_of(grid * grid["x0"])
    assert posterior.moment([2, 1]).item() == pytest.approx(mass_of(grid * grid["x0"] ** 2 * grid["x1"]), rel=1e-5)
    assert posterior.skewness()[0, 0] == pytest.approx(mass_of(grid * gap**3) / mass_of(grid * gap**2) ** 1.5, abs=1e-5)
    assert posterior.kurtosis()[0, 0] == pytest.approx(
        mass_of(grid * gap**4) / mass_of(grid * gap**2) ** 2 - 3, abs=1e-5
    )
    assert posterior.expect(lambda x: np.cos(x[:, 0])).item() == pytest.approx(
        mass_of(grid * np.cos(grid["x0"])), abs=3e-3
    )


def test_far_modes_stay_narrow():
    rng = np.random.default_rng(0)
    posterior = recovered(np.r_[rng.normal(0, 1, 500), rng.normal(300, 1, 500)])
    modes = posterior.modes().isel(time=0)
    np.testing.assert_allclose(np.sort(modes["location"][:, 0]), [0, 300], atol=0.2)
    np.testing.assert_allclose(modes["mass"], 0.5, atol=1e-3)
    pieces = posterior.highest_density_region(0.9)["pieces"][0]
    np.testing.assert_allclose(pieces, [[-1.64, 1.64], [298.36, 301.64]], atol=0.25)
    assert min(abs(posterior.map().item() - np.array([0, 300]))) < 0.2


def test_a_narrow_mode_keeps_its_shape_and_wins_the_map():
    rng = np.random.default_rng(0)
    posterior = recovered(np.r_[rng.normal(0, 3, 1600), rng.normal(20, 0.02, 400)])
    assert posterior.map().item() == pytest.approx(20, abs=0.01)
    assert posterior.density([20.0]).item() == pytest.approx(0.2 * stats.norm.pdf(0, 0, 0.02), rel=0.1)


def test_bounds_hold_all_the_mass():
    posterior = recovered(np.random.default_rng(0).random(3000), bounds={0: (0, 1)})
    inside = np.linspace(0, 1, 2001)
    density = posterior.density(inside)[0]
    assert integrate.trapezoid(density, inside) == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(density, 1, atol=0.2)
    assert (posterior.density([-0.01, 1.01]) == 0).all()
    for values in (posterior.sample(5000, rng=0), posterior.credible_box(0.999), posterior.map()):
        assert values.min() >= 0 and values.max() <= 1


def test_a_lone_atom_has_a_finite_density():
    posterior = recovered(np.arange(5), [0, 0, 1, 0, 0])
    assert posterior.mean().item() == pytest.approx(2)
    assert 0.1 < posterior.std().item() < 1
    assert np.isfinite(recovered([[3.0, 4.0]]).log_density([[3.0, 4.0]])).all()


def test_a_negative_variance_is_repaired_and_reported():
    posterior = recovered([0, 1, 2], [-0.2, 1.4, -0.2])
    assert posterior.covariance().item() > 0
    assert (np.diff(posterior.quantile([0.1, 0.5, 0.9])[0, 0]) > 0).all()
    assert posterior.diagnostics()["repaired_mass"].item() == pytest.approx(0.4)


def test_negative_weights_cancel_locally():
    """A lump and its negative copy leave nothing, where clipping would keep the lump."""
    rng = np.random.default_rng(0)
    posterior = recovered(np.r_[rng.normal(0, 1, 1000), rng.normal(10, 1, 1000)], np.r_[np.ones(1500), -np.ones(500)])
    assert posterior.probability(lower=5).item() < 0.01


def test_a_partial_grid_is_not_renormalised():
    posterior = recovered(stats.norm.ppf((np.arange(999) + 0.5) / 999))
    assert mass_of(posterior.grid({"x0": np.linspace(0, 6, 300)})) == pytest.approx(0.5, abs=1e-3)


def test_a_grid_peaks_at_the_right_labels():
    points = np.random.default_rng(0).normal([1, 8], 0.5, (500, 2))
    posterior = recovered(points, states=["east", "north"])
    for axes in ({"east": np.arange(7), "north": np.arange(11)}, {"north": np.arange(11), "east": np.arange(7)}):
        grid = posterior.grid(axes)[0]
        peak = grid.isel(grid.argmax(...))
        assert (peak["east"], peak["north"]) == (1, 8)


def test_a_box_is_joint_and_an_interval_is_not():
    posterior = recovered(np.random.default_rng(0).normal(size=(5000, 3)))
    intervals, box = posterior.credible_interval(0.95), posterior.credible_box(0.95)
    assert posterior.probability(intervals[..., 0], intervals[..., 1]).item() == pytest.approx(0.95**3, abs=3e-3)
    np.testing.assert_allclose(abs(box), stats.norm.ppf((1 + 0.95 ** (1 / 3)) / 2), atol=0.1)


def test_angles_cross_the_seam():
    degrees = (np.random.default_rng(0).normal(180, 5, 2000) + 180) % 360 - 180
    posterior = recovered(degrees, periodic={0: 360})
    assert abs(posterior.mean().item()) > 179.5 and abs(posterior.map().item()) > 179
    assert posterior.std().item() == pytest.approx(5, rel=0.05)
    np.testing.assert_allclose(posterior.credible_interval(0.9)[0, 0], [171.8, 188.2], atol=0.6)
    assert posterior.probability(170, -170).item() == pytest.approx(0.954, abs=0.01)
    np.testing.assert_allclose(posterior.density([179.0]), posterior.density([-181.0]))
    assert not posterior.diagnostics()["no_mean_direction"].any()


def test_a_uniform_heading_has_no_mean_direction():
    posterior = recovered(np.random.default_rng(0).uniform(0, 360, 3000), periodic={0: 360})
    assert posterior.summary()["no_mean_direction"].all()
    np.testing.assert_allclose(posterior.grid(50) * 360, 1, atol=0.25)


def test_selection_and_marginals_keep_labels_and_values():
    posterior = kb.recover([kb.Embedding(*lumpy(k, 2)) for k in range(4)], time=[10, 20, 30, 40], states=["a", "b"])
    xr.testing.assert_allclose(posterior.sel(time=[40, 20]).covariance(), posterior.covariance().sel(time=[40, 20]))
    xr.testing.assert_allclose(posterior.isel(time=2).marginal("b").std(), posterior.std().isel(time=[2], state=[1]))
    np.testing.assert_allclose(posterior.embedding(1).points, lumpy(1, 2)[0])


def test_a_huge_grid_is_refused_with_its_size(linear):
    model, test = linear
    with pytest.raises(kb.InputError, match="600,000,000"):
        model.filter(test.observations).grid(1000)
