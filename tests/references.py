"""Answers obtained another way, in plain NumPy and SciPy."""

import numpy as np
from scipy import signal, stats

COS, SIN = np.cos(0.3), np.sin(0.3)
MOTION = 0.97 * np.array([[COS, -SIN], [SIN, COS]])
MOTION_NOISE, SENSOR_NOISE = 0.09 * np.eye(2), 0.49


def kalman(readings):
    """Means and covariances of the linear system's filter. NaN is a missing reading."""
    mean, covariance, steps = np.zeros(2), np.eye(2) * 0.09 / (1 - 0.97**2), []
    for t, reading in enumerate(np.ravel(readings)):
        if t:
            mean, covariance = MOTION @ mean, MOTION @ covariance @ MOTION.T + MOTION_NOISE
        if not np.isnan(reading):
            gain = covariance[0] / (covariance[0, 0] + SENSOR_NOISE)
            mean, covariance = mean + gain * (reading - mean[0]), covariance - np.outer(gain, covariance[0])
        steps.append((mean, covariance))
    return tuple(np.array(column) for column in zip(*steps, strict=True))


def rts(readings):
    means, covariances = kalman(readings)
    for t in reversed(range(len(means) - 1)):
        ahead = MOTION @ covariances[t] @ MOTION.T + MOTION_NOISE
        gain = covariances[t] @ MOTION.T @ np.linalg.inv(ahead)
        means[t] += gain @ (means[t + 1] - MOTION @ means[t])
        covariances[t] += gain @ (covariances[t + 1] - ahead) @ gain.T
    return means, covariances


def gaussian_logs(points, means, covariances):
    rows = zip(np.asarray(points), means, covariances, strict=True)
    return np.array([stats.multivariate_normal.logpdf(*row) for row in rows])


def grid_filter(system, track, grid, smooth=False):
    """Densities (time, grid) of a one-dimensional system, by quadrature."""
    points, readings = grid[:, None], track.observations.to_numpy()
    controls = np.zeros((len(readings), 0)) if track.controls is None else track.controls.to_numpy()

    def moves(t):
        return stats.norm.pdf(grid, system.drift(points, controls[t]), system.noise)

    belief, filtered = stats.gaussian_kde(system.simulate(3000, 9).states.to_numpy().T)(grid), []
    for t, reading in enumerate(readings):
        belief = (belief @ moves(t) if t else belief) * np.exp(system.sensor.log_likelihood(points, reading))
        filtered.append(belief := belief / belief.sum())
    for t in reversed(range(len(readings) - 1) if smooth else ()):
        matrix = moves(t + 1)
        filtered[t] = filtered[t] * (matrix @ (filtered[t + 1] / (filtered[t] @ matrix + 1e-300)))
    return np.array(filtered) / (grid[1] - grid[0])


def wander(steps, seed, pull=0.95, step=0.3, noise=0.3):
    """A plain one-dimensional state and its noisy readings."""
    rng = np.random.default_rng(seed)
    states = signal.lfilter([step], [1, -pull], rng.standard_normal(steps))
    return states, rng.normal(states, noise)


def rmse(estimates, truth):
    gaps = np.asarray(estimates) - np.asarray(truth).reshape(np.shape(estimates))
    return np.sqrt((gaps**2).sum(-1).mean())


def coverage(posterior, truth):
    box, truth = posterior.credible_box(0.9).to_numpy(), np.reshape(np.asarray(truth), (len(posterior), -1))
    return ((box[..., 0] <= truth) & (truth <= box[..., 1])).all(1).mean()


def gram(a, b, bandwidth):
    return np.exp(-(((np.asarray(a)[:, None] - np.asarray(b)) / bandwidth) ** 2).sum(2))
