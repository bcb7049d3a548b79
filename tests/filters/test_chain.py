from itertools import product

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from references import wander
from scipy import stats

import kbfilter as kb
from kbfilter.cli import main
from kbfilter.embeddings.mixture import Mixture
from kbfilter.embeddings.space import Space
from kbfilter.recovery.density import Density

MOVES = np.array([[0.94, 0.05, 0.01], [0.02, 0.9, 0.08], [0.06, 0.01, 0.93]])
LEVELS, NAMES = np.array([0.0, 3.0, 1.5]), np.array(["idle", "run", "walk"])


def simulate(rows, seed):
    rng, modes = np.random.default_rng(seed), [0]
    for _ in range(rows - 1):
        modes.append(rng.choice(3, p=MOVES[modes[-1]]))
    return np.array(modes), rng.normal(LEVELS[modes], 0.8)


def forward(readings):
    belief, beliefs = np.linalg.matrix_power(MOVES, 500)[0], []
    for reading in readings:
        belief = belief @ MOVES * stats.norm.pdf(reading, LEVELS, 0.8)
        beliefs.append(belief := belief / belief.sum())
    return np.array(beliefs)


@pytest.fixture(scope="module")
def model():
    modes, readings = simulate(3000, 0)
    return kb.KernelBayesFilter("chain", discrete=["mode"], rng=0).fit(pd.DataFrame({"mode": NAMES[modes]}), readings)


def test_text_classes_match_the_exact_chain(model):
    modes, readings = simulate(300, 1)
    posterior = model.filter(readings)
    chances = posterior.class_probabilities("mode")
    assert list(chances["class"].values) == list(NAMES)
    assert abs(chances - forward(readings)).mean() < 0.02
    assert np.allclose(np.exp(posterior.log_density(NAMES[modes])), chances.values[np.arange(300), modes])
    assert np.allclose(posterior.entropy(), stats.entropy(chances, axis=1), atol=0.03)
    assert np.allclose(posterior.probability({"mode": "run"}, {"mode": "run"}), chances[:, 1], atol=1e-6)
    assert np.allclose(posterior.cdf([1]).values[:, 0], chances[:, :2].sum("class"), atol=1e-6)
    assert (posterior.map().values[:, 0] == chances.argmax("class")).all()
    assert set(np.unique(posterior.sample(5, rng=0))) == {0, 1, 2}
    assert model.evaluate(NAMES[modes], readings)["nll"] == pytest.approx(-posterior.log_density(modes).mean())
    with pytest.raises(kb.InputError, match="no class 'fly'"):
        posterior.log_density(["fly"] * 300)


def test_smoothing_and_paths_match_enumeration(model):
    readings, paths = np.array([0.1, 0.4, 2.3, 1.0, 2.9, 3.2]), np.array(list(product(range(3), repeat=6)))
    chances = stats.norm.pdf(readings, LEVELS[paths], 0.8).prod(1) * MOVES[paths[:, :-1], paths[:, 1:]].prod(1)
    chances *= np.linalg.matrix_power(MOVES, 500)[0, paths[:, 0]]
    exact = np.einsum("p,ptc->tc", chances / chances.sum(), np.eye(3)[paths])
    assert abs(model.smooth(readings).class_probabilities() - exact).max() < 0.08
    assert (model.most_probable_path(readings).values[:, 0] == paths[chances.argmax()]).all()
    drawn = model.sample_paths(readings, 2000, rng=0).values[..., 0].astype(int)
    assert abs(np.eye(3)[drawn].mean(1) - exact).max() < 0.09
    ahead = exact[-1] @ np.linalg.matrix_power(MOVES, 5)
    assert abs(model.forecast(readings, 5).class_probabilities()[-1] - ahead).max() < 0.06


def test_the_numbering_of_classes_does_not_matter(model):
    (modes, readings), new = simulate(3000, 0), simulate(100, 1)[1]
    other = kb.KernelBayesFilter("chain", discrete=0, rng=0).fit(np.array([500, -1, 2])[modes], readings)
    chances = other.filter(new).class_probabilities().sel({"class": [500, -1, 2]})
    assert abs(chances.values - model.filter(new).class_probabilities().values).max() < 0.01


def test_a_control_changes_the_chances_of_moving():
    rng = np.random.default_rng(0)
    pressed = rng.random(1200) < 0.1
    lit = np.cumsum(pressed) % 2
    readings = rng.normal(lit, 1.5)
    model = kb.KernelBayesFilter("chain", discrete=[0], rng=0).fit(lit[:1000], readings[:1000], pressed[:1000])
    chances = model.filter(readings[1000:], pressed[1000:]).class_probabilities().values
    assert (chances.argmax(1) == lit[1000:])[30:].mean() > 0.98


def test_a_class_beside_a_continuous_state_gets_mass_times_density():
    space = Space(np.zeros(2), np.ones(2), np.zeros(2, bool), *np.outer([-1, 1], [np.inf] * 2), (np.arange(3.0), ()))
    normal = stats.multivariate_normal([0.8, 0.0], [[0.3, 0.15], [0.15, 1.0]])
    density = Density(Mixture(np.ones((1, 1)), normal.mean[None, None], normal.cov[None, None]), space)
    inside = np.linspace(0.5, 1.5, 400)
    exact = np.trapezoid(normal.pdf(np.c_[inside, np.full(400, 0.4)]), inside)
    assert np.exp(density.log_density(np.array([[[1.0, 0.4]]]))).item() == pytest.approx(exact, rel=0.01)


def test_classes_go_through_the_command_line_files_and_plots(tmp_path, capsys):
    modes, readings = simulate(400, 2)
    heat = np.random.default_rng(0).normal(modes)
    table, saved, result = (str(tmp_path / name) for name in ("table.csv", "model.nc", "result.nc"))
    pd.DataFrame({"x_mode": NAMES[modes], "x_heat": heat, "y_a": readings, "y_b": heat + readings}).to_csv(table)
    assert not main(["fit", table, "--discrete", "x_mode", "--rule", "analogue", "-o", saved])
    assert not main(["filter", saved, table, "-o", result])
    assert not main(["filter", saved, table])
    assert "class_probability_x_mode=walk" in capsys.readouterr().out
    posterior = kb.load(result)
    assert (posterior.class_probabilities("x_mode").idxmax("class") == NAMES[modes]).mean() > 0.8
    ax = posterior.plot("x_mode", kb.read_table(table), ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == list(NAMES)


def test_a_drifting_channel_that_adds_little_is_left_out():
    def run(seed, shift):
        on = simulate(1500, seed)[0] > 0
        drift = wander(1500, seed, pull=0.998, step=0.03, noise=0.01)[1]
        return on, np.c_[np.random.default_rng(seed).normal(3 * on), 0.3 * on + drift + shift]

    model, (on, readings) = kb.KernelBayesFilter("chain", discrete=0, rng=0).fit(*run(0, 0)), run(1, 1.5)
    assert (model.filter(readings).map().values[:, 0] == on).mean() > 0.95


def test_the_default_finds_a_chain_that_was_not_declared():
    (modes, readings), new = simulate(600, 0), simulate(200, 1)[1]
    posterior = kb.KernelBayesFilter(rng=0).fit(modes, readings).filter(new)
    assert abs(posterior.probability(0.9, 1.1) - forward(new)[:, 1]).mean() < 0.05
