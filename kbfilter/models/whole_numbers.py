"""Whole numbers may be counts, or rounded readings. Held-out rows decide, channel by channel."""

import numpy as np
from scipy.special import betaln, ndtr

from kbfilter.core.arrays import Array
from kbfilter.models.counts import CountSensor
from kbfilter.models.examples import Pairs
from kbfilter.models.readings import ReadingSensor

SPARSE = 4.0  # a mean count; below it, only a channel that is steadier than a count can be a reading
STEADY = 0.7  # of a Poisson count's variance
CLEAR_GAIN = 0.05  # nats a row, to part a channel from a population that is mostly plain counts
LEAST_CHANCE = 1e-6  # so that a few wild rows cannot decide


def may_be_rounded(numbers: Array, excess: Array) -> Array:
    """Which channels of `numbers` (channel, row) are worth a second fit, given their variance over a count's."""
    return np.asarray((np.nanmean(numbers, axis=1) > SPARSE) | (excess < STEADY))


def better_as_readings(pairs: Pairs, channels: Array, counter: CountSensor, reader: ReadingSensor) -> Array:
    """For each of `channels`, which both sensors read, whether `reader` gives held-out numbers more probability."""
    counted, read = (np.searchsorted(sensor.channels, channels) for sensor in (counter, reader))
    shape, noise = counter.shape[counted].astype(float), reader.noise.shapes[read]
    gains = np.zeros(len(channels))
    for fold in np.unique(pairs.folds):
        states, numbers = pairs.states[:, pairs.folds == fold], pairs.observations[channels][:, pairs.folds == fold]
        rate = counter.without(fold).moments(states)[0][counted]
        logs = -shape * np.log1p(rate / shape) - numbers * np.log1p(shape / rate)  # the negative binomial's
        as_count = np.exp(logs - betaln(numbers + 1, shape)) / (numbers + shape)
        centre, spread = (part[read] for part in reader.without(fold).moments(states))
        edges = (np.array([np.where(numbers == 0, -np.inf, numbers - 0.5), numbers + 0.5]) - centre) / spread
        below = np.einsum("ck,eckn->ecn", noise.weights, ndtr((edges[:, :, None] - noise.means) / noise.spreads))
        gains += np.nansum(np.log((below[1] - below[0] + LEAST_CHANCE) / (as_count + LEAST_CHANCE)), 1)
    return gains / len(pairs.folds) > CLEAR_GAIN * (2 * len(channels) < len(counter.channels))
