"""Own clocks, priors, known states and late rows, against a Kalman filter written here."""

import numpy as np
import pandas as pd
import pytest
from references import rmse, wander
from scipy import stats

import kbfilter as kb
from kbfilter import simulators
from kbfilter.selection.families.points import PointFamily

STEP, DRIFT, NOISE = 0.1, np.array([[1.0, 0.6], [0.6, 2.0]]), 0.25  # the drift's covariance is per second
START = stats.multivariate_normal([1.0, -1.0], [[0.5, 0.1], [0.1, 0.3]])
PARTS = {
    "transition": kb.GaussianModel(lambda x, u: x + STEP * u[0], STEP * DRIFT),
    "sensor": kb.GaussianModel(lambda x: x, NOISE),
}


def table(times, **columns):
    return pd.DataFrame(columns, pd.Index(times, name="time"))


def logs(rows, seed):
    """Odometry on the grid, two sensors off it, and the truth on a fine clock."""
    rng, fine = np.random.default_rng(seed), np.arange(20 * rows + 1)
    speeds = rng.normal(0, 3, rows + 1)
    moves = rng.multivariate_normal([0, 0], DRIFT * STEP / 20, len(fine)) + speeds[-(-fine // 20), None] * STEP / 20
    states, times = START.mean + moves.cumsum(0), fine * STEP / 20
    first, second = fine[7::20], fine[10:-20:30] + rng.integers(-6, 6, len(fine[10:-20:30]))
    readings = {
        "a": table(times[first], a=rng.normal(states[first, 0], NOISE**0.5)),
        "b": table(times[second], b=rng.normal(states[second, 1], NOISE**0.5)),
    }
    return table(times, p=states[:, 0], q=states[:, 1]), readings, table(times[::20], speed=speeds)


def kalman(readings, controls, known=None, smooth=False):
    """Means and standard deviations at every time that any table has."""
    given = [*readings.values(), controls, *([] if known is None else [known])]
    events = pd.concat([own.set_axis(own.index.to_numpy().round(9)) for own in given], axis=1, sort=True)
    speeds, gaps = events["speed"].bfill(), np.diff(events.index, prepend=0)
    mean, covariance, steps = START.mean, START.cov, []
    for (_, row), speed, gap in zip(events.iterrows(), speeds, gaps, strict=True):
        ahead = mean, covariance = mean + speed * gap, covariance + DRIFT * gap
        for name, j, noise in (("a", 0, NOISE), ("b", 1, NOISE), ("p", 0, 1e-12), ("q", 1, 1e-12)):
            if np.isfinite(row.get(name, np.nan)):
                gain = covariance[j] / (covariance[j, j] + noise)
                mean, covariance = mean + gain * (row[name] - mean[j]), covariance - np.outer(gain, covariance[j])
        steps.append([mean, covariance, ahead])
    for now, later in zip(steps[-2::-1], steps[::-1] if smooth else (), strict=False):
        gain = now[1] @ np.linalg.inv(later[2][1])
        now[:2] = now[0] + gain @ (later[0] - later[2][0]), now[1] + gain @ (later[1] - later[2][1]) @ gain.T
    return pd.DataFrame([[*mean, *abs(cov.diagonal()) ** 0.5] for mean, cov, _ in steps], events.index)


def assert_near(posterior, exact, tolerance):
    exact = exact.loc[posterior.time.values.round(9)].to_numpy()
    assert abs(np.c_[posterior.mean(), posterior.std()] - exact).mean(0).max() < tolerance


TRUTH, READINGS, CONTROLS = logs(40, 1)


@pytest.fixture(scope="module")
def given():
    truth = logs(400, 0)[0][::20]
    readings = truth.set_axis(["a", "b"], axis=1) + np.random.default_rng(0).normal(0, NOISE**0.5, truth.shape)
    return kb.KernelBayesFilter("gaussian", **PARTS, rng=0).fit(truth, readings, logs(400, 0)[2])


@pytest.mark.parametrize("smooth", [False, True])
def test_readings_count_at_their_own_times(given, smooth):
    run, exact = given.smooth if smooth else given.filter, kalman(READINGS, CONTROLS, smooth=smooth)
    posterior = run(READINGS, CONTROLS, prior=START)
    assert len(posterior) == len(exact)
    assert_near(posterior, exact, 0.01)
    asked = run(list(READINGS.values()), CONTROLS, prior=START, at=[0.2, 1.234, 3.0])
    assert list(asked.time.values) == [0.2, 1.234, 3.0]
    assert_near(asked, kalman(READINGS | {"at": table([1.234])}, CONTROLS, smooth=smooth), 0.01)


@pytest.mark.parametrize("smooth", [False, True])
def test_known_states_condition_the_other_coordinates_too(given, smooth):
    known = TRUTH.iloc[[203, 400, 611]].copy()
    known.iloc[0, 0] = known.iloc[1, 1] = np.nan
    posterior = (given.smooth if smooth else given.filter)(READINGS, CONTROLS, prior=START, known_states=known)
    assert_near(posterior, kalman(READINGS, CONTROLS, known, smooth), 0.01)


def test_late_rows_end_where_the_exact_filter_does(given, tmp_path):
    arrivals = [(t, {"control": row}, t) for t, row in CONTROLS.iterrows()]
    for delay, own in zip((0.0, 0.27), READINGS.values(), strict=True):
        arrivals += [(t + delay, {"y": row}, t) for t, row in own.iterrows()]
    tracker = given.start(START, window=0.3)
    for k, (_, row, time) in enumerate(sorted(arrivals, key=lambda arrival: arrival[0])):
        last = tracker.step(**row, time=time)
        if k == 50:
            tracker.save(tmp_path / "tracker.nc")
            tracker = kb.load(tmp_path / "tracker.nc", **PARTS)
    assert_near(last, kalman(READINGS, CONTROLS), 0.01)
    np.testing.assert_allclose(last.mean()[0], given.filter(READINGS, CONTROLS, prior=START).mean()[-1], atol=1e-6)
    assert len(tracker.position.recent.labels) < 30
    with pytest.raises(kb.InputError, match="late"):
        tracker.step({"a": 0.0}, time=3.5)


def test_a_model_is_learned_and_scored_from_tables_on_their_own_clocks():
    truth, readings, controls = logs(700, 0)
    model = kb.KernelBayesFilter("gaussian", rng=0).fit(truth[3::7], readings, controls)
    exact, report = kalman(READINGS, CONTROLS), model.evaluate(TRUTH[::3], READINGS, CONTROLS, prior=START)
    errors = exact.iloc[:, :2].to_numpy() - TRUTH.iloc[(exact.index / STEP * 20).round().astype(int)].to_numpy()
    assert (report["state_scores"].sel(state_metric="rmse") < 1.15 * np.sqrt((errors**2).mean(0))).all()


@pytest.fixture(scope="module", params=[{"rule": "residual", "memory": ()}, {"atoms": 600}, {"rule": "analogue"}])
def point_atoms(request):
    families = {"residual": PointFamily, "analogue": "analogue"}
    settings = request.param | {"rule": families[request.param.get("rule", "residual")]}
    states, readings = wander(1500, 0)
    return kb.KernelBayesFilter(**settings, rng=0).fit(table(np.arange(1500), x=states), readings)


def test_point_atoms_take_parts_of_steps_and_known_states(point_atoms):
    pull, variance = 0.95, 0.09 / (1 - 0.95**2)
    times = np.arange(60) + np.random.default_rng(0).uniform(-0.4, 0.4, 60)
    states, readings = wander(60, 1)
    known, readings[np.arange(60) % 10 > 6] = np.where(np.arange(60) % 10 == 7, states, np.nan), np.nan
    prior = variance * pull ** abs(times - times[:, None])
    values, noises = np.fmax(known, readings), np.where(np.isnan(known), 0.09, 0)
    seen = np.isfinite(values)
    gains = prior[:, seen] @ np.linalg.inv(prior[seen][:, seen] + np.diag(noises[seen]))
    exact = np.c_[gains @ values[seen], abs(variance - np.vecdot(gains, prior[:, seen])) ** 0.5]
    posterior = point_atoms.smooth(table(times, y0=readings), known_states=known, at=times)
    assert_near(posterior, pd.DataFrame(exact, times.round(9)), 0.05)
    assert np.nanmax(abs(posterior.mean()[:, 0] - known)) < 0.01


def test_occasional_truth_removes_an_offset_and_invents_none(linear):
    model, (states, readings, _) = linear[0], simulators.linear().simulate(1000, 2)
    plain, shifted = (rmse(model.filter(readings + offset).mean(), states) for offset in (0, 1.5))
    told = [rmse(model.filter(readings + b, known_states=states[::25]).mean(), states) for b in (0, 1.5)]
    assert told[0] < plain and told[1] - told[0] < 0.2 * (shifted - plain)


def test_every_form_of_prior_sets_the_first_row(given):
    nothing, still = np.full((2, 2), np.nan), np.zeros(2)
    forms = [[2.0, 1.0], {"q": 1, "p": 2}, pd.Series({"time": 0, "q": 1.0, "p": 2.0}), table([0], q=[1.0], p=[2.0])]
    forms += [stats.uniform([1.99, 0.99], 0.02), stats.t(5, [2, 1], 0.01)]
    for prior in [*forms, {"p": stats.uniform(1.9, 0.2), "q": 1}, stats.multivariate_t([2, 1], 1e-4, df=5)]:
        np.testing.assert_allclose(given.smooth(nothing, still, prior=prior).mean()[0], [2, 1], atol=0.02)
    np.testing.assert_allclose(given.most_probable_path(nothing, still, prior=[2, 1])[1], [2, 1], atol=0.02)
    ahead = given.forecast(nothing, 3, still, np.zeros(3), prior=START)
    np.testing.assert_allclose(ahead.covariance()[-1], START.cov + 4 * STEP * DRIFT, rtol=0.02)
    partial = given.filter(nothing, still, prior={"p": 2}).std()[0]
    assert partial[0] < 0.01 and partial[1] > 1
    with pytest.raises(kb.InputError, match="2 states"):
        given.filter(nothing, still, prior=stats.norm())
    with pytest.raises(kb.InputError, match="of 2 states"):
        given.filter(nothing, still, prior=stats.uniform([0, 1, 2]))


@pytest.mark.parametrize("settings", [{"rule": "gaussian"}, {"rule": "residual", "atoms": 2000}])
def test_given_parts_may_depend_on_the_elapsed_time_and_the_state(settings, tmp_path):
    parts = {
        "transition": kb.GaussianModel(
            lambda x, u, dt: x * np.exp(-dt), lambda x, dt: 1 - np.exp(-2 * dt) + 0 * x, timed=True
        ),
        "sensor": kb.GaussianModel(lambda x: x, lambda x: 0.13 - 0.12 * np.tanh(x)),
    }
    kb.KernelBayesFilter(**settings, **parts, rng=0).fit_simulator([0], 600).save(tmp_path / "model.nc")
    model, times = kb.load(tmp_path / "model.nc", **parts), np.array([0, 0.05, 0.8, 1.9])
    posterior = model.filter(table(times, y=np.full(4, np.nan)), prior=2.0)
    assert_near(posterior, pd.DataFrame(np.c_[2 * np.exp(-times), (1 - np.exp(-2 * times)) ** 0.5], times), 0.04)
    for place, noise in ((2, 0.0143), (-2, 0.2457)):
        spread = model.filter(table([0], y=[place]), prior=stats.norm(place, 0.3)).std().item()
        assert spread == pytest.approx((1 / 0.09 + 1 / noise) ** -0.5, rel=0.1)


def test_a_rule_that_cannot_refuses_by_name():
    states, readings = wander(80, 0)
    rule = kb.PublishedRule("kalman", 0.5, 0.5, 0.01, 0.01)
    model = kb.KernelBayesFilter(rule, rng=0).fit(states, table(np.arange(80), y=readings))
    with pytest.raises(kb.InputError, match="rule 'kalman' cannot use known_states"):
        model.filter(readings, known_states=states)
    with pytest.raises(kb.InputError, match="rule 'kalman' moves only in even steps"):
        model.filter(table(np.arange(80), y=readings), at=[3.5])


@pytest.mark.parametrize(
    ("given_as", "message"),
    [
        ({"at": [2.0, 1.0]}, "increase"),
        ({"known_states": table([900.0, 901.0], p=[0, 0])}, "far from the times"),
        ({"known_states": np.zeros((3, 2))}, "each need a time column"),
        ({"prior": {"r": 1}}, "lack"),
    ],
)
def test_what_cannot_be_placed_is_refused(given, given_as, message):
    with pytest.raises(kb.InputError, match=message):
        given.filter(READINGS, CONTROLS, **given_as)
    with pytest.raises(kb.InputError, match="whole row numbers"):
        given.filter(np.zeros((5, 2)), np.zeros(5), at=[1.5])
