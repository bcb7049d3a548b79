"""The Kalman filter and smoother of one channel, under many linear models at once.

    x[t] = F[t] x[t−1] + w,  w ~ N(0, s·elapsed·diag(q))        z[t] = h[t]·x[t] + e,  e ~ N(0, s·r)

F is the identity but for a small leading block. The other coordinates are regression coefficients, whose regressors
add to the reading (h) or to the coordinate CYCLE (the rest of F). So a step costs one rank-one update, O(state²).
The scale s is learned on the way, as a discounted mean of the squared innovations, which makes each prediction
a Student's t (West and Harrison's variance discounting). The smoother is de Jong's, and inverts no matrix.

Where a reading is missing, as in a forecast, the drift may also turn: it takes a shock that leaves h·x unchanged.

A Gaussian is held as one matrix (state, state + 1): its covariance in units of s, and its mean as a last column.
"""

import math
from typing import NamedTuple

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.core.compiled import compiled

LEVEL, SLOPE, CYCLE = range(3)  # the first coordinates of the state

# The columns of a record, which has one row for each row of the series. The variance is the prediction's, less
# the noise r. The precision is the weight that the reading got, and the freedom is 0 until a run has had a reading.
# The jump is the variance that a shift added to the level's shock.
PREDICTED, VARIANCE, INNOVATION, PRECISION, SCALE, FREEDOM, JUMP, LOG_LIKELIHOOD = range(8)

# The level has shifted once a sum of the surprises with this memory reaches SHIFT, where an outlier counts as 1.
MEMORY, SHIFT = 0.7, 1.65
LARGEST_JUMP = 1e9  # a greater variance would leave only rounding errors after the update

# The scale has changed once a count of the outliers with this memory passes UNREST, as it does at five in a row.
UNREST_MEMORY, UNREST = 0.9, 4.0
# While that count is below LONE, an outlier beyond GLITCH times the limit pulls the less the further out it is.
LONE, GLITCH = 1.5, 9.0


class System(NamedTuple):
    blocks: Array  # (member, moving, moving), which lead F
    wander: Array  # (member, state), the q
    noise: Array  # (member,) the r
    usual: Array  # (member,) the scale that s is drawn back to
    discount: Array  # (member,)
    initial: Array  # (member, state, state + 1), the Gaussian that a run starts from
    shared: Array  # (member, state), which coordinates are instead kept from the run before
    turning: Array  # (member,) the variance of the drift's shock at a row with no reading
    vague: float  # a prediction with more variance than this is mostly prior, and its error says nothing of s


class Inputs(NamedTuple):
    design: Array  # (row, state), the h; a NaN regressor stands for one of mean 0 and variance 1
    drives: Array  # (row, state), likewise
    elapsed: Array  # (row,) infinite where a run starts, and 0 where the state is this row's already

    def cut(self, rows: slice) -> "Inputs":
        return Inputs(*(part[rows] for part in self))


@compiled
def _move(block: Array, gaussian: Array, spare: Array) -> None:
    """[P | m] ← [B P Bᵀ | B m], where `block` leads B."""
    moving, width = spare.shape
    for i in range(moving):
        for k in range(width):
            spare[i, k] = 0.0
        for j in range(moving):
            entry = block[i, j]
            if entry != 0:
                for k in range(width):
                    spare[i, k] += entry * gaussian[j, k]
    for i in range(moving):
        for j in range(i + 1):
            total = 0.0
            for k in range(moving):
                total += spare[i, k] * block[j, k]
            gaussian[i, j] = gaussian[j, i] = total
        for j in range(moving, width - 1):
            gaussian[i, j] = gaussian[j, i] = spare[i, j]
        gaussian[i, width - 1] = spare[i, width - 1]


@compiled
def _feed(gaussian: Array, source: int, target: int, weight: float) -> None:
    """As `_move`, for x[target] += weight·x[source]."""
    for k in range(len(gaussian) + 1):
        gaussian[target, k] += weight * gaussian[source, k]
    for k in range(len(gaussian)):
        gaussian[k, target] += weight * gaussian[k, source]


@compiled
def _turn(gaussian: Array, drift: int, time: float, variance: float) -> None:
    """Add a shock to the drift, and take `time` times that from the level, so the trend bends but does not jump."""
    gaussian[drift, drift] += variance
    gaussian[LEVEL, drift] -= time * variance
    gaussian[drift, LEVEL] -= time * variance
    gaussian[LEVEL, LEVEL] += time * time * variance


@compiled
def forward(
    values: Array, inputs: Inputs, system: System, gaussians: Array, scales: Array, links: Array, outlier: float
) -> Array:
    """Filter `values` (member, row), and return the records (member, row, column).

    `gaussians` and `scales` (member, 5) are advanced in place. The latter holds the degrees of freedom, the sum of
    squares, 1 once this run has had a reading, the running sum of surprises, and the running count of outliers.
    `links` (member, row or 0, state) receives the covariance of
    each predicted state with its reading. A reading beyond `outlier` deviations pulls no harder than one that far out.
    """
    design, drives, elapsed = inputs
    blocks, wander, noise, usual, discount, initial, shared, turning, vague = system
    drift = blocks.shape[1]
    (members, rows), size = values.shape, design.shape[1]
    records = np.zeros((members, rows, LOG_LIKELIHOOD + 1))
    link, spare = np.empty(size + 1), np.empty((blocks.shape[1], size + 1))
    for m in range(members):
        own, block, record = gaussians[m], blocks[m], records[m]
        freedom, squares, is_anchored, bias, unrest = scales[m]
        for t in range(rows):
            if elapsed[t] == np.inf:
                is_anchored = bias = unrest = 0.0
                for i in range(size):
                    if not shared[m, i]:
                        for j in range(size):
                            own[i, j] = own[j, i] = initial[m, i, j]
                        own[i, size] = initial[m, i, size]
            elif elapsed[t]:
                _move(block, own, spare)
                for i in range(size):
                    own[i, i] += elapsed[t] * wander[m, i]
                    if math.isnan(drives[t, i]):
                        own[CYCLE, CYCLE] += own[i, i] + own[i, size] ** 2 * freedom / squares
                    elif drives[t, i]:
                        _feed(own, i, CYCLE, drives[t, i])
                if is_anchored and math.isnan(values[m, t]):
                    _turn(own, drift, design[t, drift], elapsed[t] * turning[m])
            variance = 0.0
            for j in range(size + 1):
                link[j] = 0.0
            for i in range(size):
                regressor = design[t, i]
                if math.isnan(regressor):
                    variance += own[i, i] + own[i, size] ** 2 * freedom / squares
                elif regressor:
                    for j in range(size + 1):
                        link[j] += regressor * own[i, j]
            for i in range(size):
                variance += 0.0 if math.isnan(design[t, i]) else design[t, i] * link[i]
            record[t, PREDICTED], record[t, VARIANCE] = link[size], abs(variance)
            error = values[m, t] - link[size]
            if not math.isnan(error):
                precision = 1 / (abs(variance) + noise[m])
                if is_anchored:  # the first reading only places the level
                    square, limit = error * error * precision, outlier**2 * squares / freedom * (1 + 8 / freedom)
                    height = 1 / (24 * freedom**3) - 1 / (4 * freedom)  # Stirling's series for the t's constant
                    height -= 0.5 * math.log(2 * math.pi * squares / (freedom * precision))
                    record[t, LOG_LIKELIHOOD] = height - (freedom + 1) / 2 * math.log(1 + square / squares)
                    unrest = UNREST_MEMORY * unrest + (square > limit)
                    if unrest > UNREST:  # the scale is learned anew, from this surprise on
                        freedom = 1.0
                        squares = square
                        limit = outlier**2 * square
                        unrest = 0.0
                    bias = MEMORY * bias + math.copysign(math.sqrt(min(square / limit, 1.0)), error)
                    if abs(bias) > SHIFT:
                        jump = record[t, JUMP] = min(error * error * freedom / squares, LARGEST_JUMP)
                        own[LEVEL, LEVEL] += jump
                        link[LEVEL] += jump
                        record[t, VARIANCE] += jump
                        precision, bias = 1 / (record[t, VARIANCE] + noise[m]), 0.0
                        square = min(error * error * precision, squares / freedom)
                    if square > limit:
                        weight = math.sqrt(limit / square)
                        if unrest < LONE:
                            weight *= min(GLITCH * weight, 1.0) ** 3
                        precision *= weight
                        square = min(square * weight, GLITCH * limit)
                    if variance < vague:
                        freedom = discount[m] * (freedom - 1) + 2
                        squares = discount[m] * (squares - usual[m]) + usual[m] + square
                is_anchored, link[size] = 1.0, -error
                record[t, INNOVATION], record[t, PRECISION] = error, precision
                for i in range(size):
                    gain = link[i] * precision
                    for j in range(size + 1):
                        own[i, j] -= gain * link[j]
            for i in range(size if links.shape[1] else 0):
                links[m, t, i] = link[i]
            record[t, SCALE], record[t, FREEDOM] = squares / freedom, freedom * is_anchored
        scales[m, 0] = freedom
        scales[m, 1] = squares
        scales[m, 2] = is_anchored
        scales[m, 3] = bias
        scales[m, 4] = unrest
    return records


@compiled
def backward(records: Array, links: Array, inputs: Inputs, blocks: Array, pulls: Array) -> Array:
    """What the later rows add to the filtered mean of h·x, and take from its variance: (2, member, row).

    The rows are those of one run, as `forward` left them, with no NaN among the inputs.
    `pulls` (member, 1 + row or 0, state) receives the gradient of the log likelihood with respect to the state before
    the first row, and then to each row's predicted state. Times a shock's variance, that is the smoothed shock.
    """
    design, drives, elapsed = inputs
    members, rows, size = links.shape
    changes, pulled = np.zeros((2, members, rows)), np.empty(size)
    spare = np.empty((blocks.shape[1], size + 1))
    for m in range(members):
        own, block = np.zeros((size, size + 1)), blocks[m].T.copy()  # the curvature, beside the gradient
        for t in range(rows - 1, -1, -1):
            precision, pull, curvature = records[m, t, PRECISION], 0.0, 0.0
            for i in range(size):
                total = 0.0
                for j in range(size):
                    total += own[i, j] * links[m, t, j]
                pulled[i] = total
                pull += own[i, size] * links[m, t, i]
                curvature += total * links[m, t, i]
            left = 1 - precision * records[m, t, VARIANCE]
            changes[0, m, t], changes[1, m, t] = left * pull, left * left * curvature
            for i in range(size):
                along = precision * ((1 + precision * curvature) * design[t, i] - pulled[i])
                across = precision * design[t, i]
                for j in range(size):
                    own[i, j] += along * design[t, j] - across * pulled[j]
                own[i, size] += across * (records[m, t, INNOVATION] - pull)
                if pulls.shape[1]:
                    pulls[m, t + 1, i] = own[i, size]
            if elapsed[t]:
                for i in range(size):
                    if drives[t, i]:
                        _feed(own, CYCLE, i, drives[t, i])
                _move(block, own, spare)
        if pulls.shape[1]:
            for i in range(size):
                pulls[m, 0, i] = own[i, size]
    return changes


@compiled
def roll_out(states: Array, inputs: Inputs, blocks: Array) -> None:
    """Turn a start and then each row's shocks (member, 1 + row, state) into the states, in place."""
    members, _, size = states.shape
    moving = blocks.shape[1]
    for m in range(members):
        for t in range(len(inputs.elapsed)):
            for i in range(size):
                if i < moving and inputs.elapsed[t]:
                    for j in range(moving):
                        states[m, t + 1, i] += blocks[m, i, j] * states[m, t, j]
                else:
                    states[m, t + 1, i] += states[m, t, i]
                if inputs.elapsed[t]:
                    states[m, t + 1, CYCLE] += inputs.drives[t, i] * states[m, t, i]
