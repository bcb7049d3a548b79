"""Tagged dataclasses as a Dataset: a JSON tree, and the arrays packed end to end by type.

Loading builds only classes that have a tag, by filling in their fields, so it never runs a file's code.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr

from kbfilter.core.arrays import Array
from kbfilter.core.errors import InputError
from kbfilter.core.tags import CLASSES, TAGS


@dataclass(eq=False)
class Node:
    """An object as plain data."""

    tag: str
    fields: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]


class Code(NamedTuple):
    """The place of one of the user's own functions."""

    role: str


def encode(root: Any, code: Mapping[str, Any]) -> xr.Dataset:
    """`code` names the user's own callables, which are left out and must be passed again to `build`."""
    roles = {id(function): role for role, function in code.items()}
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
        if type(value) not in TAGS:
            raise InputError(f"cannot save a {type(value).__name__}; make it a dataclass and mark it with `stored`")
        names = [field.name for field in fields(value)]
        return {"class": TAGS[type(value)], "fields": {name: visit(getattr(value, name)) for name in names}}

    tree = json.dumps({"root": visit(root), "nodes": nodes}).encode()
    packed = {name: np.concatenate(parts) for name, parts in buffers.items()} | {"tree": np.frombuffer(tree, np.uint8)}
    dataset = xr.Dataset({name: (f"{name}_index", values) for name, values in packed.items() if len(values)})
    return dataset.assign_attrs(checksum=checksum(dataset))


def unpack(dataset: xr.Dataset) -> Any:
    """The stored root as plain data: numbers, text, arrays, tuples, dicts, `Node` and `Code`."""
    if checksum(dataset) != dataset.attrs["checksum"]:
        raise ValueError("its checksum is wrong")
    tree = json.loads(dataset["tree"].to_numpy().tobytes())
    built: list[Any] = []

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(visit, value))
        if not isinstance(value, dict):
            return value
        if "dict" in value:
            return {key: visit(item) for key, item in value["dict"].items()}
        return built[value["node"]] if "node" in value else Code(value["code"])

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
            built.append(Node(node["class"], {name: visit(item) for name, item in node["fields"].items()}))
    return visit(tree["root"])


def rewritten(root: Any, rewrite: Callable[[Any], Any]) -> Any:
    """Replace each `Node`, innermost first. What is shared stays shared."""
    done: dict[Node, Any] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, Node):
            if value not in done:
                done[value] = rewrite(Node(value.tag, visit(value.fields)))
            return done[value]
        if isinstance(value, dict):
            return {key: visit(item) for key, item in value.items()}
        return tuple(map(visit, value)) if type(value) is tuple else value

    return visit(root)


def build(root: Any, code: Mapping[str, Any]) -> Any:
    """From plain data to objects, with the user's `code` back in its places."""

    def given(value: Any) -> Any:
        if not isinstance(value, Code):
            return value
        if code.get(role := value.role) is None:
            again = f"load(path, {role.split()[0]}=...)"
            raise InputError(f"this model uses your own {role}, and a file holds no code; pass it again: {again}")
        return code[role]

    def built(node: Node) -> Any:
        if node.tag not in CLASSES:
            raise InputError(f"the file holds a {node.tag!r}; import the module that defines it before loading")
        return CLASSES[node.tag](**{name: given(value) for name, value in node.fields.items()})

    return rewritten(root, built)


def checksum(dataset: xr.Dataset) -> str:
    digest = hashlib.sha256()
    for name in sorted(map(str, dataset.data_vars)):
        digest.update(np.ascontiguousarray(dataset[name].to_numpy()).tobytes())
    return digest.hexdigest()
