"""From format 2 to format 3: a mix's shares and widths go into one calibrator, and a decoder becomes a filter.

An old decoder keeps its learners and the sizes and shape of its errors. The file has no training rows to learn the rest
from, so its errors get typical lifetimes, it gains nothing from later readings, and it has no likelihood.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from kbfilter.core.arrays import Array
from kbfilter.embeddings.errors import ErrorEmbedding
from kbfilter.embeddings.mixture import Mixture
from kbfilter.filters.calibrator import Slopes
from kbfilter.io.migrations.screens import fault_model, fault_state
from kbfilter.io.objects import Node, rewritten
from kbfilter.models.decoder.channels import SPANS, ChannelMemory
from kbfilter.models.decoder.spread import Ignorance
from kbfilter.models.decoder.targets import Targets
from kbfilter.regression.processes import LEAST_VARIANCE, Moments, Processes

ATOMS = 1024
ERROR_SHARES, ERROR_LIFETIMES = np.array([0.3, 0.5, 0.2]), np.array([1.0, 30.0, 1000.0])
COLD_LIFETIME = 20.0
VOTE_DEVIATION = 0.3
MOST_PROCESSES = 32  # the columns that persist least are taken as white


def migrated(root: Any) -> Any:
    fitted = root[0] if isinstance(root, tuple) else root

    def step(node: Node) -> Node:
        if node.tag == "structure-moments":  # the count of recent outliers is new
            return Node(node.tag, node.fields | {"scales": np.pad(node["scales"], ((0, 0), (0, 1)))})
        if node.tag == "ensemble":
            return _ensemble(node)
        return _progress(node, fitted["ensemble"]) if node.tag == "progress" else node

    return rewritten(root, step)


def _ensemble(old: Node) -> Node:
    shares, adaptation = old["shares"], old.fields.get("adaptation")
    misfit = adaptation.fields if adaptation else {"usual": np.full(len(shares), np.nan)}
    has_decoder = any(member.tag.endswith("decoder") for member in old["members"])
    # Widths grew half as fast for a decoder. Where it lost trust, its variance now grows and loses it share.
    slopes = Slopes(misfit=0.5, variance=float(has_decoder), inflation=(1 + shares @ np.isfinite(misfit["usual"])) / 2)
    usual = np.where(old["space"]["angles"], np.inf, old["monitor"].fields.get("closeness", 1.0) + 1e-12)
    calibrator = {
        "shares": shares,
        "widths": np.ones(len(shares)),
        "slopes": np.array(slopes),
        "pull": 0.0,
        "widening": old["widening"],
        "misfit": Node("misfit-scale", misfit),
        "usual_variances": np.tile(usual, (len(shares), 1)),
        "ranges": np.zeros((2, len(usual))),
        "monitor": old["monitor"],
    }
    members = tuple(_member(member, old) for member in old["members"])
    kept = {name: old.fields.get(name) for name in ("space", "region", "log_scales", "novelty")}
    faults = fault_model(old.fields.get("screen"), len(old["log_scales"]))
    return Node("ensemble", kept | {"members": members, "calibrator": Node("calibrator", calibrator), "faults": faults})


def _member(old: Node, ensemble: Node) -> Node:
    states, angles = ensemble["region"]["states"], ensemble["space"]["angles"]
    if old.tag == "history-decoder":
        noise = Mixture(**old["noise"].fields)
        targets = Targets(np.ones(len(angles), bool), angles, np.zeros((1, len(angles))))
        fields = {name: old[name] for name in ("history", "trend", "usual", "whitener")}
        regression = Node("averages-regression", fields | {"targets": targets, "bias": noise.mean()[0]})
        return _decoder(regression, targets, noise, states)
    if old.tag != "decoder":
        return old
    readout = old["readout"]
    targets = Targets(**readout["targets"].fields, floor=readout["floor"], power=readout["power"])
    gap_costs = np.outer(np.r_[readout["ignorance"], np.zeros(len(SPANS))], np.ones(targets.size + targets.votes))
    fields = {
        "targets": targets,
        "channels": _channels(old["channels"]),
        "committee": old["committee"],
        "spread": readout["spread"],
        "vote_deviations": np.full(targets.votes, VOTE_DEVIATION),
        "variances": np.r_[readout["variances"], np.ones(targets.votes)],
        "ignorance": Ignorance(readout["ignorance"], gap_costs),
    }
    return _decoder(Node("history-regression", fields), targets, Mixture(**readout["noise"].fields), states)


def _decoder(regression: Node, targets: Targets, noise: Mixture, states: Array) -> Node:
    """The atoms of its embedding are drawn from the `noise` that it had."""
    root, errors = np.eye(targets.size + targets.votes), np.zeros((0, 1))
    if size := targets.size:
        noise = noise.marginal(np.flatnonzero(targets.is_continuous))
        root[:size, :size] = np.linalg.cholesky(noise.covariance()[0])
        errors = np.linalg.solve(root[:size, :size], noise.quadrature(ATOMS)[0].T)
    count = errors.shape[1]
    lifetimes = np.r_[ERROR_LIFETIMES.repeat(len(root)), np.full(len(root), COLD_LIFETIME)]
    fields = {
        "regression": regression,
        "embedding": ErrorEmbedding(errors, None, np.zeros((count, 0)), float(count), np.zeros(count, int)),
        "loadings": np.kron(np.sqrt(ERROR_SHARES), root),
        "persistence": np.exp(-1 / lifetimes),
        "training": targets.moments(states, np.full(len(states), 1 / len(states))),
    }
    return Node("decoder", fields | {"lookahead": None, "has_likelihood": False})


def _channels(old: Node) -> Node:
    """Each column faded to its mean as a first-order process does."""
    persistence, followed = old["persistence"], _followed(old)
    loadings = np.eye(len(persistence))[:, followed]
    processes = Processes(np.ascontiguousarray(loadings), persistence[followed], 1 + LEAST_VARIANCE - loadings.sum(1))
    kept = {name: value for name, value in old.fields.items() if name != "persistence"}
    return Node(old.tag, kept | {"processes": processes, "importance": np.full(len(persistence), 1 / len(persistence))})


def _followed(channels: Node) -> Array:
    return np.argsort(channels["persistence"])[-MOST_PROCESSES:]


def _progress(old: Node, ensemble: Node) -> Node:
    """Only the lead kept the prior, until the first row."""
    members = ensemble["members"]
    lead = old["states"][0]
    prior = lead.fields.get("latest", lead).fields.get("prior") if isinstance(lead, Node) else None
    states = tuple(_state(state, member, prior) for state, member in zip(old["states"], members, strict=True))
    misfits = old.fields.get("misfits")
    kept = {name: old[name] for name in ("alarm", "streak", "novelty", "offsets") if name in old.fields}
    misfits = np.zeros(len(states)) if misfits is None else misfits
    faults = fault_state(old.fields.get("screen"), len(ensemble["log_scales"]))
    return Node("progress", kept | {"states": states, "misfits": misfits, "faults": faults})


def _state(old: Node, member: Node, prior: Node | None) -> Node:
    if member.tag == "history-decoder":
        return Node("decoder-state", {"memory": old["sums"], "prior": prior})
    if member.tag != "decoder":
        return old
    followed, size = _followed(member["channels"]), len(member["channels"]["centre"])
    channels = ChannelMemory.empty(len(followed), size)
    if old["channels"] is not None:
        last, waits, known, coldness = np.split(old["channels"], size * np.arange(1, 4))
        hidden = Moments(last[followed], np.diag(1 - known[followed]))
        channels = replace(channels, hidden=hidden, columns=np.array([last, waits]))
        channels.averages[0] = coldness
    memory = Node("regression-memory", {"channels": channels, "learners": old["learners"]})
    return Node("decoder-state", {"memory": memory, "prior": prior})
