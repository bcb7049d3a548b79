"""Smoothing, forecasts, known models, plain series and images, each against a reference.

    python scenarios/benchmarks/tasks.py [TASK ...] [--data FOLDER]

FOLDER is as for accuracy.py. A measured problem with no x_ columns is a plain series.
"""

import argparse
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import problems
from exact import exact_filter, exact_smoother, grid_smoother
from scipy import stats

import kbfilter as kb
from kbfilter.simulators import System, Track


def rmse(estimates: Any, truth: Any) -> float:
    return float(np.sqrt(((np.asarray(estimates) - np.asarray(truth)) ** 2).sum(1).mean()))


@cache
def logged(name: str) -> tuple[kb.KernelBayesFilter, list[Track]]:
    train, test = problems.draw(name, 2000, 0)
    return kb.KernelBayesFilter(rng=0).fit(*problems.by_role(train)), test


@cache
def exact_nll(name: str) -> float:
    return -np.mean([exact_filter(problems.STANDARD[name], track)[1] for track in logged(name)[1]])


def divergence(name: str, model: kb.KernelBayesFilter) -> float:
    return model.evaluate(*problems.by_role(logged(name)[1]))["nll"].item() - exact_nll(name)


def smoothing(folders: list[Path]) -> Iterator[str]:
    for name in ("linear", "growth", "terrain"):
        model, test = logged(name)
        report = model.evaluate(*problems.by_role(test), smooth=True)
        smoother = grid_smoother if name == "growth" else exact_smoother
        exact = np.concatenate([smoother(problems.STANDARD[name], track) for track in test])
        excess = report["rmse"].item() / rmse(exact, np.concatenate([track.states for track in test])) - 1
        yield f"smoother, {name}: RMSE {excess:+.1%} on the true model's, coverage {report['coverage'].item():.3f}"
    for folder in folders:
        train, test = (problems.by_role(problems.read(folder / f"{part}.csv")) for part in ("train", "test"))
        if train[0][0].shape[1] and folder.name not in problems.SIMULATED:
            model = kb.KernelBayesFilter(rng=0).fit(*train)
            errors = [model.evaluate(*test, smooth=smooth)["rmse"].item() for smooth in (False, True)]
            yield f"smoother, {folder.name}: RMSE {errors[0]:.4g} filtered, {errors[1]:.4g} smoothed"


def forecasts(folders: list[Path]) -> Iterator[str]:
    model, test = logged("linear")
    motion = problems.STANDARD["linear"].drift(np.eye(2), np.zeros(0)).T
    tracker, mean, covariance, losses, covered = model.start(), np.zeros(2), 1.5 * np.eye(2), [], []
    states = test[0].states.to_numpy()
    for t, reading in enumerate(test[0].observations.to_numpy()[:-20]):
        tracker.step(reading)
        gain = covariance[0] / (covariance[0, 0] + 0.49)
        mean, covariance = mean + gain * (reading - mean[0]), covariance - np.outer(gain, covariance[0])
        ahead = []
        for _ in range(20):
            last = ahead[-1] if ahead else (mean, covariance)
            ahead.append((motion @ last[0], motion @ last[1] @ motion.T + 0.09 * np.eye(2)))
        mean, covariance = ahead[0]
        future, exact = (
            tracker.forecast(20),
            [stats.multivariate_normal(*moments, seed=t * 20 + k) for k, moments in enumerate(ahead)],
        )
        points = np.array([step.rvs() for step in exact])
        losses.append(
            [step.logpdf(point) for step, point in zip(exact, points, strict=True)] - future.log_density(points).values
        )
        box, truth = future.credible_box(0.9).values, states[t + 1 : t + 21]
        covered.append(((box[..., 0] <= truth) & (truth <= box[..., 1])).all(1))
    yield (
        f"forecast, linear, 1 to 20 steps: KL at most {np.mean(losses, 0).max():.3f}, "
        f"coverage {np.mean(covered, 0).min():.3f} to {np.mean(covered, 0).max():.3f}"
    )


def known(folders: list[Path]) -> Iterator[str]:
    for name, system in problems.STANDARD.items():
        transition = kb.GaussianModel(system.drift, np.square(system.noise))
        if len(system.start) <= 2:
            model = kb.KernelBayesFilter(
                transition=transition, sensor=kb.Likelihood(system.sensor.log_likelihood), rng=0
            )
            yield f"true model, {name}: KL {divergence(name, model.fit(*system.simulate(2000, 0))):.3f}"
    for name in ("terrain", "ranges"):
        train = problems.by_role(problems.draw(name, 2000, 0)[0])
        alone = [divergence(name, simulated(problems.STANDARD[name], seed)) for seed in range(4)]
        rows = [divergence(name, kb.KernelBayesFilter(rng=seed).fit(*train)) for seed in range(4)]
        yield f"simulator alone, {name}, four seeds: KL {np.round(alone, 3)}; from 2,000 rows {np.round(rows, 3)}"


def simulated(system: System, seed: int) -> kb.KernelBayesFilter:
    control = None

    def steer(state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        nonlocal control
        control = system.steer(0, state, control, rng)
        return control

    motion, sensor = kb.Simulator(system.move), kb.Simulator(system.sensor.sense)
    model = kb.KernelBayesFilter(transition=motion, sensor=sensor, rng=seed)
    return model.fit_simulator(list(system.start.values()), controls=steer if system.steer else None)


def series(folders: list[Path]) -> Iterator[str]:
    for folder in folders:
        (train, *_), (test, *_) = (problems.read(folder / f"{part}.csv") for part in ("train", "test"))
        if train.states.shape[1]:
            continue
        model, values = kb.KernelBayesFilter(rng=0).fit(observations=train.observations), test.observations.to_numpy()
        tracker, errors, covered = model.start(), [], []
        tracker.extend(train.observations.to_numpy()[-50:])  # the test rows follow on from these
        for t in range(len(values) - 20):
            future = tracker.forecast(20).isel(time=[0, 4, 19])
            truth, ends = values[[t, t + 4, t + 19]], future.credible_interval(0.9).values
            errors.append(future.mean().values - truth)
            covered.append((ends[..., 0] <= truth) & (truth <= ends[..., 1]))
            tracker.step(values[t])
        scores = np.sqrt(np.square(errors).mean((0, 2))).round(2), np.mean(covered, (0, 2)).round(3)
        yield f"series, {folder.name}, 1, 5 and 20 steps ahead: RMSE {scores[0]}, coverage {scores[1]}"


def images(folders: list[Path]) -> Iterator[str]:
    system = kb.simulators.pendulum_images()
    scores = (
        kb.KernelBayesFilter(rng=0)
        .fit(*system.simulate(2000, 0))
        .evaluate(*system.simulate(1000, 1))["scores"]
        .to_pandas()
    )
    yield (
        f"pendulum, 20 by 20 images: RMSE {scores['rmse'].iloc[0]:.3f}, "
        f"Kalman decoder {scores['rmse'].iloc[1]:.3f}, coverage {scores['coverage'].iloc[0]:.3f}"
    )


TASKS = {task.__name__: task for task in (smoothing, forecasts, known, series, images)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--data", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    measured = [path.parent for path in sorted(options.data.glob("*/train.csv"))] if options.data else []
    for task in options.tasks or TASKS:
        for line in TASKS[task](measured):
            print(line, flush=True)
