"""Frozen dataclasses as a Dataset: a JSON tree, and the arrays packed end to end by type.

Loading builds only the classes that it is handed, by filling in their fields, so it never runs a file's code.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError


def encode(root: Any, classes: Iterable[type], code: Mapping[str, Any]) -> xr.Dataset:
    """`code` names the user's own callables, which are left out and must be passed again to `decode`."""
    allowed, roles = set(classes), {id(function): role for role, function in code.items()}
    buffers: dict[str, list[Array]] = {}
    seen: dict[int, int] = {}
    nodes: list[Any] = []

    def visit(value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if id(value) in roles:
            return {"code": roles[id(value)]}
        if type(value) in (tuple, list):
            return [visit(item) for item in value]
        if isinstance(value, dict):
            return {"dict": {key: visit(item) for key, item in value.items()}}
        if id(value) not in seen:  # what is shared stays shared
            nodes.append(node_of(value))
            seen[id(value)] = len(nodes) - 1
        return {"node": seen[id(value)]}

    def node_of(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            # The order in memory steers BLAS's rounding, so it is kept.
            order: Literal["C", "F"] = "F" if value.flags.f_contiguous and not value.flags.c_contiguous else "C"
            parts = buffers.setdefault(value.dtype.name, [])
            parts.append(value.ravel(order))
            return {"array": value.dtype.name, "start": sum(map(len, parts[:-1])), "shape": value.shape, "order": order}
        if type(value) not in allowed:
            raise InputError(f"cannot save a {type(value).__name__}")
        names = [field.name for field in fields(value)] if is_dataclass(value) else value._fields
        return {"class": type(value).__name__, "fields": {name: visit(getattr(value, name)) for name in names}}

    tree = json.dumps({"root": visit(root), "nodes": nodes}).encode()
    packed = {name: np.concatenate(parts) for name, parts in buffers.items()} | {"tree": np.frombuffer(tree, np.uint8)}
    dataset = xr.Dataset({name: (f"{name}_index", values) for name, values in packed.items() if len(values)})
    return dataset.assign_attrs(checksum=checksum(dataset))


def decode(dataset: xr.Dataset, classes: Iterable[type], code: Mapping[str, Any]) -> Any:
    if checksum(dataset) != dataset.attrs["checksum"]:
        raise ValueError("its checksum is wrong")
    allowed, tree = {kind.__name__: kind for kind in classes}, json.loads(dataset["tree"].to_numpy().tobytes())
    built: list[Any] = []

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(visit, value))
        if not isinstance(value, dict):
            return value
        if "dict" in value:
            return {key: visit(item) for key, item in value["dict"].items()}
        if "node" in value:
            return built[value["node"]]
        if code.get(role := value["code"]) is None:
            raise InputError(
                f"this model uses your own {role}, and a file holds no code; pass it again: load(path, {role}=...)"
            )
        return code[role]

    for node in tree["nodes"]:
        if "array" in node:
            size = int(np.prod(node["shape"]))
            flat = (
                dataset[node["array"]].to_numpy()[node["start"] : node["start"] + size]
                if size
                else np.zeros(0, node["array"])
            )
            built.append(flat.reshape(node["shape"], order=node["order"]).copy("K"))
        else:
            built.append(allowed[node["class"]](**{name: visit(item) for name, item in node["fields"].items()}))
    return visit(tree["root"])


def checksum(dataset: xr.Dataset) -> str:
    digest = hashlib.sha256()
    for name in sorted(map(str, dataset.data_vars)):
        digest.update(np.ascontiguousarray(dataset[name].to_numpy()).tobytes())
    return digest.hexdigest()
