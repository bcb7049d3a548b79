"""From format 1 to format 2.

Format 1 named each object after its class at the time. Most only need their tag.
"""

from typing import Any

import numpy as np
from scipy.linalg import block_diag

from kbfilter.core.arrays import Array
from kbfilter.io.objects import Node, rewritten
from kbfilter.models.hidden import factored

TAGS = {
    "Position": "position", "Fitted": "fitted", "KalmanDecoder": "kalman-decoder", "Candidate": "candidate",
    "Usage": "usage", "Schema": "schema", "Role": "role", "Columns": "columns", "Clock": "clock", "Moment": "moment",
    "Watch": "monitor", "Region": "region", "Widening": "widening", "MovingAtoms": "particles", "Lattice": "lattice",
    "Analogues": "analogues", "SumRule": "sum-rule", "KalmanSumRule": "kalman-sum-rule",
    "ModelSumRule": "model-sum-rule", "HerdedSumRule": "herded-sum-rule", "DensityUpdate": "density-update",
    "BayesUpdate": "bayes-update", "ExampleObservations": "example-observations",
    "KalmanUpdate": "kalman-update", "RevealUpdate": "reveal-update", "LearnedMotion": "learned-motion",
    "LagMotion": "lag-motion", "GivenMotion": "given-motion", "GivenSensor": "given-sensor",
    "SensorBank": "sensor-bank", "SaturatingSensor": "saturating-sensor", "ReadingSensor": "reading-sensor",
    "CountSensor": "count-sensor", "Decoder": "history-decoder", "RunningAverages": "running-averages",
    "NoiseDraws": "noise-draws", "ChannelNoise": "channel-noise", "Trend": "trend", "Committee": "committee",
    "Locator": "locator",
    "Regression": "regression", "Basis": "basis", "TrainingAtoms": "training-atoms",
    "LowRankFeatures": "low-rank-features", "Mixture": "mixture", "Space": "space",
    "GaussianKernel": "gaussian-kernel", "LaplaceKernel": "laplace-kernel", "MaternKernel": "matern-kernel",
}  # fmt: skip
FIELDS = {"notches": "quanta", "most_doubt": "most_uncertainty", "watch": "monitor"}


def migrated(root: Any) -> Any:
    root = rewritten(root, _renamed)
    fitted, *positions = root if isinstance(root, tuple) else (root,)
    old = fitted["ensemble"]
    members = tuple(_member(member, old["space"]) for member in old["members"])
    fitted.fields["ensemble"] = ensemble = Node("ensemble", old.fields | {"members": members})
    for position in positions:
        position.fields["progress"] = _progress(position["progress"], ensemble)
    return root


def _renamed(node: Node) -> Node:
    kept = {FIELDS.get(name, name): value for name, value in node.fields.items() if name != "tiling"}  # a speed-up
    return Node(TAGS.get(node.tag, node.tag), kept)


def _member(old: Node, space: Node) -> Node:
    if old.tag == "HistoryFilter":
        decoder: Node = old["decoder"]
        return decoder
    if old["update"].tag == "ShiftUpdate":
        return _gaussian(old["transition"], old["update"]["density"]["sensor"], space)
    member = Node("weighted-filter", {"transition": old["transition"], "rule": old["update"], "space": space})
    if old["innovations"]:
        return Node("whitened-filter", {"inner": member, "persistence": old["innovations"]["persistence"]})
    return Node("relocating-filter", member.fields | {"locator": old["locator"]}) if old["locator"] else member


def _gaussian(particles: Node, bank: Node, space: Node) -> Node:
    """The ensemble Kalman update stood for one Gaussian atom, and becomes that, with the same motion and sensor."""
    motion, states = particles["motion"], particles["usual_states"]
    size = len(space["centre"])
    mean, covariance = (
        (np.zeros(size), motion["covariance"]) if motion.tag == "given-motion" else _moments(motion["noise"]["shape"])
    )
    seen = size * (1 + len(motion.fields.get("memory", ())))
    covariances = [_noise_covariance(part.fields.get("inside", part)) for part in bank["parts"]]
    loadings, shapes = factored(block_diag(*covariances))
    usual = np.ones((1, 1)), states[:seen].mean(1, float)[None, None], np.cov(states[:seen]).reshape(1, 1, seen, seen)
    errors = {"loadings": np.zeros((size, 0)), "persistence": np.zeros(0), "mean": mean, "covariance": covariance}
    sensor = {"bank": bank, "all_angles": np.zeros(bank["size"], bool), "sees_controls": len(states) > seen}
    fields = {
        "motion": motion,
        "motion_errors": Node("motion-errors", errors | {"jitter": 0 * covariance}),
        "sensor": Node("sensor-moments", sensor),
        "sensor_errors": Node(
            "sensor-errors", {"loadings": loadings, "persistence": 0 * loadings[0], "shapes": shapes}
        ),
        "usual": Node("mixture", dict(zip(("weights", "means", "covariances"), usual, strict=True))),
    }
    return Node(
        "gaussian-filter", fields | {"space": space, "far": None, "is_tethered": np.arange(seen) >= size, "splits": 9}
    )


def _moments(mixture: Node, step: int = 0) -> tuple[Array, Array]:
    weights, means = mixture["weights"][step], mixture["means"][step]
    gaps = means - weights @ means
    return weights @ means, np.tensordot(weights, mixture["covariances"][step], 1) + gaps.T * weights @ gaps


def _noise_covariance(sensor: Node) -> Array:
    """In units of the sensor's own spread."""
    if sensor.tag == "count-sensor":
        return np.eye(len(sensor["channels"]))
    noise = sensor["noise"]
    spreads = np.sqrt([_moments(noise["shapes"], step)[1].item() for step in range(len(sensor["channels"]))])
    return np.asarray(
        np.outer(spreads, spreads) * (np.eye(len(spreads)) if noise["correlation"] is None else noise["correlation"])
    )


def _as_gaussian(belief: Node, member: Node) -> Node:
    seen = len(member["is_tethered"])
    points, width = belief["points"][:seen].astype(float), seen + len(member["sensor_errors"]["persistence"])
    means, covariances = np.zeros((width, 1)), np.eye(width)[None]
    means[:seen, 0] = np.average(points, 1, belief["weights"])
    covariances[0, :seen, :seen] = np.cov(points, aweights=belief["weights"])
    return Node("gaussian-atoms", {"points": means, "weights": np.ones(1), "covariances": covariances})


def _progress(old: Node, ensemble: Node) -> Node:
    states = tuple(_state(*pair) for pair in zip(old["carries"], ensemble["members"], strict=True))
    return Node("progress", {"states": states, "alarm": old["alarm"]})


def _state(carry: Node, member: Node) -> Node:
    if member.tag == "history-decoder":
        return Node("history-decoder-state", {"sums": carry["history"]})
    latest = Node("latest-belief", {name: carry[name] and _belief(carry[name]) for name in ("belief", "prior")})
    if member.tag == "gaussian-filter" and carry["belief"]:
        latest.fields["belief"] = _as_gaussian(carry["belief"], member)
    if member.tag == "relocating-filter" and carry["missed"]:
        latest["belief"].tag = "missed-belief"
    if member.tag == "whitened-filter":
        return Node("whitened-state", {"latest": latest, "observation": carry["history"]})
    return latest


def _belief(old: Node) -> Node:
    atoms = {"points": old["points"], "weights": old["weights"]}
    # Only the kernel Kalman rule's is needed again. A lattice's served the backward pass, and ends in indices.
    if not old["latent"] or old["latent"][-1].dtype.kind == "i":
        return Node("belief", atoms)
    return Node(
        "feature-belief", atoms | dict(zip(("mean", "covariance", "last_predicted"), old["latent"], strict=True))
    )
