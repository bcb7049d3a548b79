"""The backward pass: smoothed beliefs, sampled paths and the most probable path. Each is linear in the length."""

from collections.abc import Sequence

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.belief import Rows
from kbfilter.filters.ensemble import Ensemble
from kbfilter.filters.filtering import Carry, Filter, Step, Trace
from kbfilter.recovery.cloud import Cloud
from kbfilter.recovery.density import Density
from kbfilter.recovery.estimate import Pending

VITERBI_ATOMS = 96


def smooth(ensemble: Ensemble, rows: Rows, lag: int | None = None) -> Pending:
    """With a `lag`, each row looks only that many rows ahead. A decoder has no backward pass, and stays as filtered."""
    traces = []
    for member in ensemble.members:
        if not isinstance(member, Filter):
            traces.append(member.run(Carry(), rows))
            continue
        steps = list(member.steps(Carry(), rows))
        last = len(steps) - 1
        whole = 0 if lag is None else max(last - lag, 0)
        weights = [_retraced(member, steps, rows, t, t + (lag or 0))[0] for t in range(whole)]
        weights += _retraced(member, steps, rows, whole, last)
        cloud = _cloud(member, steps, weights)
        traces.append(Trace(cloud, np.array([step.log_likelihood for step in steps]), np.ones(len(rows)), Carry()))
    return ensemble.combine(traces, rows, 0.0)[0]


def _cloud(member: Filter, steps: Sequence[Step], weights: Sequence[Array]) -> Cloud:
    tape = member.tape(len(steps))
    for step, own in zip(steps, weights, strict=True):
        tape.append(step.filtered.points, own)
    return tape.cloud()


def _retraced(member: Filter, steps: Sequence[Step], rows: Rows, first: int, last: int) -> list[Array]:
    weights = [steps[last].filtered.weights]
    for t in range(last, first, -1):
        weights.append(_step_back(member, steps, rows, t, weights[-1]))
    return weights[::-1]


def _step_back(member: Filter, steps: Sequence[Step], rows: Rows, t: int, later: Array) -> Array:
    """From weights (..., atom) at row t to weights at the row before."""
    before = steps[t - 1].filtered
    if steps[t].is_fresh:
        return np.broadcast_to(before.weights, later.shape)
    earlier = member.transition.retrace(before, steps[t].predicted, later, rows.controls[t], rows.elapsed[t])
    return np.asarray(earlier / earlier.sum(-1, keepdims=True), before.weights.dtype)


def sample_paths(ensemble: Ensemble, rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """Whole paths (row, path, coordinate) by backward sampling, from each filter in proportion to its share."""
    filters = [(m, share) for m, share in zip(ensemble.members, ensemble.shares, strict=True) if isinstance(m, Filter)]
    shares = np.array([share for _, share in filters])
    paths = []
    for (member, _), wanted in zip(filters, rng.multinomial(count, shares / shares.sum()), strict=True):
        if not wanted:
            continue
        steps = list(member.steps(Carry(), rows))
        path = np.empty((len(rows), wanted, member.size))
        weights = np.tile(steps[-1].filtered.weights, (wanted, 1))
        for t in reversed(range(len(rows))):
            edges = np.maximum(weights, 0).cumsum(1)
            chosen = (edges[:, :-1] < rng.random((wanted, 1)) * edges[:, -1:]).sum(1)
            path[t] = steps[t].filtered.points[: member.size, chosen].T
            if t:
                weights = _step_back(member, steps, rows, t, _one_hot(chosen, weights.shape[1]))
        paths.append(path)
    return np.concatenate(paths, 1)[:, rng.permutation(count)]


def most_probable_path(ensemble: Ensemble, rows: Rows) -> Array:
    """(row, coordinate), by dynamic programming over the lead filter's likeliest atoms at each row."""
    member = ensemble.lead
    steps = list(member.steps(Carry(), rows))
    smoothed = _retraced(member, steps, rows, 0, len(rows) - 1)
    cloud = _cloud(member, steps, [step.filtered.weights for step in steps])
    kept = np.argsort(-np.array(smoothed), 1)[:, :VITERBI_ATOMS]
    places = np.take_along_axis(cloud.points, kept[:, None], 2).mT
    # An atom's weight is a mass. Where atoms crowd together, the same mass means a higher density.
    log_masses = np.log(np.take_along_axis(cloud.weights, kept, 1).clip(1e-30))
    crowding = Density(cloud.recover(ensemble.space, 8), ensemble.space).log_density(places) - log_masses
    scores, links = log_masses[-1] + crowding[-1], []
    for t in range(len(rows) - 1, 0, -1):
        chances = _step_back(member, steps, rows, t, _one_hot(kept[t], cloud.weights.shape[1]))[:, kept[t - 1]]
        options = scores[:, None] + np.log(chances.clip(1e-30))
        links.append(options.argmax(0))
        scores = options.max(0) + crowding[t - 1]
    path = [scores.argmax()]
    for link in reversed(links):
        path.append(link[path[-1]])
    return np.asarray(places[np.arange(len(rows)), path], float)


def _one_hot(chosen: Array, atoms: int) -> Array:
    return np.asarray(chosen[:, None] == np.arange(atoms), np.float32)
