"""Fit the calibrator to rows that the members have not learned from, by a proper score.

The score is the mean log density at the true states, less a multiple of the log of the mean's squared error. Rows that
err alike count as one episode, and the parameters have Gaussian priors, so few episodes move them little. The priors
hold what one data set cannot show: how much harder new runs are, and how well the signs tell of that. They were chosen
on splits of the training files of the measured benchmarks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from kbfilter.core.arrays import Array, episodes, standard_error
from kbfilter.embeddings.belief import RESTART
from kbfilter.filters.calibrator import Calibrator, MisfitScale, Signs, Slopes
from kbfilter.filters.monitor import Monitor
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import FEW_ROWS, Mix, Widening, unseen_breadth
from kbfilter.selection import thresholds
from kbfilter.selection.stacking import error_weight
from kbfilter.selection.trials import Trial

WIDTHS = np.array([0.5, 1.0, 2.0, 5.0])  # of the scale mixture; then comes the broad density
PULLS = (0.0, 0.5)
STRIDE = math.log(2) / 2
LOG_WIDTHS = STRIDE * np.arange(-6, 15)  # at which densities are tabulated
SHARE_DEVIATION, SLOPE_DEVIATION, BROAD_DEVIATION = 0.7, 0.1, 4.0  # of their logs, in every prior
ONE_EPISODE = 16  # rows; so few cannot even show that their errors belong together
CEILING = 1.5  # of the state's variance


class Prior(NamedTuple):
    slopes: Slopes
    log_odds: tuple[float, ...]  # of each width and of the broad density
    width_deviation: float  # of the log widths
    odds_deviation: float
    margin: float  # the held-out standard deviations of misfit that chance explains
    most_episodes: float  # held-out rows share their day and their apparatus, however many they are
    variance_weight: float  # in the score; it is less where the held-out variance says less about the next run


EXACT = Prior(Slopes(misfit=0.5, inflation=1.0), (-2.5, 0, -3, -6, -8), 0.5, 2.0, 4.0, math.inf, 0.5)
"""Where the data is Markov and ample, so that a member may be exact."""

ROUGH = Prior(Slopes(0.5, 0.5, 1.6, 0.2, 0.75), (-2.5, 0, -1.5, -4, -10), 0.08, 1.0, 1.0, 80.0, 0.15)
"""Otherwise."""

OPTIMISM, MOST_OPTIMISM = 4.0, 3.0
"""There, members are chosen on the held-out episodes, and errors that outlast a fold are learned as if true. As in
Akaike's criterion, the log of what that hides grows with the coordinates and falls with the episodes."""

NEW_RUNS = ROUGH._replace(width_deviation=0.2, most_episodes=math.inf)
"""About what `fit` found, for rows that show the new conditions themselves."""


def fit_calibrator(members: Sequence[Trial], shares: Array) -> Calibrator:
    """From the members' held-out trials, and a first guess at their `shares`."""
    trials = members[0].trials
    rows = math.inf if trials.has_given_motion else len(trials.examples.known)
    prior = ROUGH if trials.is_hedged or rows < 2 * FEW_ROWS else EXACT
    log_likelihoods = np.array([np.where(one.member.has_density, one.log_likelihoods, np.nan) for one in members])
    variances = np.array([trial.mixture.variance().mean(0) for trial in members])
    states = trials.examples.states[trials.examples.known]
    guess = Calibrator(
        shares,
        np.ones(len(members)),
        np.array(prior.slopes),
        0.0,
        Widening(WIDTHS, np.tile(softmax(prior.log_odds), (len(members), 1)), CEILING * unseen_breadth(rows)),
        MisfitScale.fit(log_likelihoods, trials.present, prior.margin),
        np.where(trials.examples.space.angles, np.inf, variances),
        np.array([states.min(0), states.max(0)]),
        _monitor(members, shares),
    )
    as_is = replace(guess, widening=Widening.none(len(members)))
    if not len(trials.runs.arrivals):  # single updates say nothing about the width after many
        return as_is
    scoring = Scoring(members, guess, prior)
    fitted = scoring.likeliest()
    if prior is ROUGH:
        optimism = OPTIMISM * trials.examples.space.size**0.75 / scoring.episodes + (ONE_EPISODE / rows) ** 2
        return replace(fitted, widths=fitted.widths * np.exp(min(optimism, MOST_OPTIMISM)))
    if not members[0].member.has_density:  # a published rule is never exact
        return fitted
    gains = scoring.log_densities(fitted) - scoring.log_densities(as_is)
    # Each fitted width or share flatters the score by about a nat in all (Akaike 1974). A disaster averted is no noise.
    luck = len(WIDTHS) / scoring.episodes + standard_error(gains.clip(max=3))
    return fitted if gains.mean() - luck > thresholds.WIDTH_PRICE else as_is


def refit_calibrator(members: Sequence[Trial], calibrator: Calibrator) -> Calibrator:
    """On the members' trials of new runs. It starts from what `fit` found, so doing it again changes nothing."""
    trained = calibrator.trained or calibrator
    fitted = Scoring(members, trained, NEW_RUNS).likeliest()
    rows = np.count_nonzero(members[0].trials.present)
    monitor = trained.monitor.towards(_monitor(members, fitted.shares), rows / (rows + 2 * FEW_ROWS))
    return replace(fitted, monitor=monitor, trained=trained)


@dataclass(frozen=True)
class Scoring:
    """How calibrators near a first `guess` would have scored on the rows of some members' trials."""

    members: Sequence[Trial]
    guess: Calibrator
    prior: Prior

    def likeliest(self) -> Calibrator:
        """The maximum of episodes × score + log prior."""
        weight = 1 / (1 / self.episodes + 1 / self.prior.most_episodes)
        # Where rare errors are huge, a start with too light a broad tail would be mended by widening everything.
        starts = np.zeros((3, 2 * len(self.members) + self.guess.widening.shares.shape[1] + len(self.guess.slopes)))
        starts[:, -1 - len(self.guess.slopes)] = 0, 0.5, 1

        def solved(pull: float) -> tuple[float, Calibrator]:
            def loss(scores: Array) -> float:
                return float(scores @ scores / 2 - weight * self._score(self._moved(scores, pull)))

            first = min(starts, key=loss)
            found = minimize(loss, first, method="L-BFGS-B", tol=1e-4, bounds=[(-10, 10)] * len(first))
            return found.fun, self._moved(found.x, pull)

        return min(map(solved, self._tables), key=lambda fit: fit[0])[1]

    def log_densities(self, calibrator: Calibrator, mix: Mix | None = None) -> Array:
        """(row,) at the true states, interpolated in the tables."""
        mix, widening = mix or calibrator(self._signs), calibrator.widening
        table, broad = self._tables[calibrator.pull], self._broad
        densities = np.exp(_interpolated(table, np.log(mix.widths[..., None] * widening.widths)).clip(max=600))
        own = np.vecdot(densities, widening.shares[:, :-1]) + broad * (widening.shares[:, -1] + RESTART)
        return np.asarray(np.log(np.vecdot(own, mix.shares) + 1e-100))

    def _score(self, calibrator: Calibrator) -> float:
        """As in `stack`, but with shares and widths that follow the signs, and with a score of the variance.

        A tail that costs the log score nothing can swamp the standard deviation. So the mean variance V is scored
        against the mean squared error S too, by a multiple of −(log V + S / V) (Dawid and Sebastiani 1999).
        """
        mix = calibrator(self._signs)
        errors = mix.shares[..., None] * self._errors
        squares = (errors.sum(1) ** 2).mean(0) + 1e-20
        new_squares = squares.mean() + thresholds.FRESH_ERROR * (errors**2).sum(1).mean()
        ratios = squares / self._mean_variance(calibrator, mix)
        penalty = error_weight(len(squares)) * np.log(new_squares)
        penalty += self.prior.variance_weight * (ratios - np.log(ratios)).mean()
        return float(self.log_densities(calibrator, mix).mean() - penalty)

    def _mean_variance(self, calibrator: Calibrator, mix: Mix) -> Array:
        """(coordinate,) of the calibrated densities, over the rows."""
        widening, within = calibrator.widening, self._within
        factors = widening.factors(within[..., None], mix.widths[..., None, None] * widening.widths)
        stretched = within * np.vecdot(factors**2, widening.shares[:, None, :-1])
        gaps = (1 - calibrator.pull) * (self._errors - mix.shares[:, None] @ self._errors)
        broad = 2 * widening.shares[:, -1:] * self.members[0].trials.region.covariance.diagonal()
        variances = stretched + (self._signs.variances - within) + gaps**2 + broad
        return np.asarray((mix.shares[:, None] @ variances).mean((0, 1)))

    def _moved(self, scores: Array, pull: float) -> Calibrator:
        """The guess, with each parameter moved by so many of its prior's standard deviations."""
        guess, count = self.guess, len(self.members)
        shares, widths, odds, slopes = np.split(scores, [count, 2 * count, -len(guess.slopes)])
        variants = guess.widening.shares * softmax(
            np.r_[self.prior.odds_deviation * odds[:-1], BROAD_DEVIATION * odds[-1]]
        )
        return replace(
            guess,
            shares=softmax(np.log(guess.shares) + SHARE_DEVIATION * shares),
            widths=guess.widths * np.exp(self.prior.width_deviation * widths),
            slopes=guess.slopes * np.exp(SLOPE_DEVIATION * slopes),
            pull=pull,
            widening=replace(guess.widening, shares=variants / variants.sum(1, keepdims=True)),
        )

    @cached_property
    def episodes(self) -> float:
        errors, variances = (self.guess.shares @ part for part in (self._errors, self._signs.variances))
        return episodes((errors / np.sqrt(variances)).clip(-3, 3))

    @cached_property
    def _signs(self) -> Signs:
        trials = self.members[0].trials
        log_likelihoods = np.array([trial.log_likelihoods for trial in self.members])
        misfits = self.guess.misfit.run(np.zeros(len(self.members)), log_likelihoods, trials.present)
        means = np.stack([trial.mixture.mean() for trial in self.members], 1)
        variances = np.stack([trial.mixture.variance() for trial in self.members], 1)
        return Signs(misfits[trials.scored_rows], means, variances)

    @cached_property
    def _within(self) -> Array:
        """(row, member, coordinate) the variance within the components, which is what widths act on."""
        mixtures = [trial.mixture for trial in self.members]
        return np.stack([(one.weights[:, None] @ one.spreads**2)[:, 0] for one in mixtures], 1)

    @cached_property
    def _errors(self) -> Array:
        """(row, member, coordinate)."""
        return np.stack([trial.errors for trial in self.members], 1)

    @cached_property
    def _broad(self) -> Array:
        """(row, member) the density of the broad variant."""
        return np.stack([trial.densities[:, -1] for trial in self.members], 1)

    @cached_property
    def _tables(self) -> dict[float, Array]:
        """For each pull, the log densities (row, member, width) at the true states."""
        trials, tables = self.members[0].trials, {}
        for pull in PULLS if len(self.members) > 1 else PULLS[:1]:
            mix = replace(self.guess, pull=pull)(self._signs)
            tables[pull] = table = np.empty((*self._broad.shape, len(LOG_WIDTHS)))
            for k, j in np.ndindex(table.shape[1:]):
                mixture = self.guess.widening.stretched(self.members[k].mixture, np.exp(LOG_WIDTHS[j]))
                density = Density(mixture.shifted(mix.shift(k)), trials.examples.space)
                table[:, k, j] = density.log_density(trials.truth[:, None])[:, 0].clip(-300)
        return tables


def _interpolated(table: Array, log_widths: Array) -> Array:
    """Read `table` (row, member, width) at `log_widths` (row, member, variant), by Lagrange's cubic."""
    places = ((log_widths - LOG_WIDTHS[0]) / STRIDE).clip(1, len(LOG_WIDTHS) - 2.001)
    firsts = len(LOG_WIDTHS) * np.arange(table[..., 0].size).reshape(*table.shape[:2], 1)
    a, b, c, d = (table.take(firsts + places.astype(int) + step) for step in (-1, 0, 1, 2))
    t = places % 1
    return np.asarray(t * (t - 1) * ((t + 1) * d - (t - 2) * a) / 6 + (t + 1) * (t - 2) * ((t - 1) * b - t * c) / 2)


def _monitor(members: Sequence[Trial], shares: Array) -> Monitor:
    trials = members[0].trials
    errors = np.tensordot(shares, [trial.errors for trial in members], 1)
    closeness = float(((errors**2).mean(0) / trials.region.covariance.diagonal()).min())
    return Monitor.fit(members[0].log_likelihoods, trials.present, closeness)
