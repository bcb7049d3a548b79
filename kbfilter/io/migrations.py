"""Bring files of older formats up to date. It works on plain data, before any class is built.

Format 1 named each object after its class at the time. Most only need their tag.
"""

from typing import Any

import numpy as np

from kbfilter.io.objects import Node, rewritten

TAGS = {
    "Position": "position", "Fitted": "fitted", "KalmanDecoder": "kalman-decoder", "Candidate": "candidate",
    "Usage": "usage", "Schema": "schema", "Role": "role", "Columns": "columns", "Clock": "clock", "Moment": "moment",
    "Watch": "monitor", "Region": "region", "Widening": "widening", "MovingAtoms": "particles", "Lattice": "lattice",
    "Analogues": "analogues", "SumRule": "sum-rule", "KalmanSumRule": "kalman-sum-rule",
    "ModelSumRule": "model-sum-rule", "HerdedSumRule": "herded-sum-rule", "DensityUpdate": "density-update",
    "ShiftUpdate": "shift-update", "BayesUpdate": "bayes-update", "ExampleObservations": "example-observations",
    "KalmanUpdate": "kalman-update", "RevealUpdate": "reveal-update", "LearnedMotion": "learned-motion",
    "LagMotion": "lag-motion", "GivenMotion": "given-motion", "GivenSensor": "given-sensor",
    "SensorBank": "sensor-bank", "SaturatingSensor": "saturating-sensor", "ReadingSensor": "reading-sensor",
    "CountSensor": "count-sensor", "Decoder": "history-decoder", "RunningAverages": "running-averages",
    "NoiseDraws": "noise-draws", "ChannelNoise": "channel-noise", "Trend": "trend", "Committee": "committee",
    "Locator": "locator", "Tiling": "tiling",
    "Regression": "regression", "Basis": "basis", "TrainingAtoms": "training-atoms",
    "LowRankFeatures": "low-rank-features", "Mixture": "mixture", "Space": "space",
    "GaussianKernel": "gaussian-kernel", "LaplaceKernel": "laplace-kernel", "MaternKernel": "matern-kernel",
}  # fmt: skip
FIELDS = {"notches": "quanta", "most_doubt": "most_uncertainty", "watch": "monitor"}


def migrated(root: Any, version: int) -> Any:
    """`root` is a fitted model, or a tracker's pair of a model and its position."""
    if version > 1:
        return root
    root = rewritten(root, _renamed)
    fitted, *positions = root if isinstance(root, tuple) else (root,)
    old = fitted["ensemble"]
    members = tuple(_member(member, old["space"]) for member in old["members"])
    fitted.fields["ensemble"] = ensemble = Node("ensemble", old.fields | {"members": members})
    for position in positions:
        position.fields["progress"] = _progress(position["progress"], ensemble)
    return root


def _renamed(node: Node) -> Node:
    return Node(TAGS.get(node.tag, node.tag), {FIELDS.get(name, name): value for name, value in node.fields.items()})


def _member(old: Node, space: Node) -> Node:
    if old.tag == "HistoryFilter":
        decoder: Node = old["decoder"]
        return decoder
    member = Node("weighted-filter", {"transition": old["transition"], "rule": old["update"], "space": space})
    if old["innovations"]:
        return Node("whitened-filter", {"inner": member, "persistence": old["innovations"]["persistence"]})
    return Node("relocating-filter", member.fields | {"locator": old["locator"]}) if old["locator"] else member


def _progress(old: Node, ensemble: Node) -> Node:
    """Where decoders knew most, forecasts set off from the last answer of the one that knew most."""
    carries, answer = old["carries"], None
    known = ensemble["shares"] * [bool(carry.fields.get("answer")) * carry["trust"] for carry in carries]
    if known.sum() > 0.5:
        density = carries[np.argmax(known)]["answer"]
        atoms = {"points": density["means"][0].T, "weights": density["weights"][0]}
        answer = Node("belief", atoms | {"covariances": density["covariances"][0]})
    states = tuple(_state(carry, member) for carry, member in zip(carries, ensemble["members"], strict=True))
    return Node("progress", {"states": states, "alarm": old["alarm"], "answer": answer})


def _state(carry: Node, member: Node) -> Node:
    if member.tag == "history-decoder":
        return Node("history-decoder-state", {"sums": carry["history"], "has_prior": bool(carry["prior"])})
    latest = Node("latest-belief", {name: carry[name] and _belief(carry[name]) for name in ("belief", "prior")})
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
