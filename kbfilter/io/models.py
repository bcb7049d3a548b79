"""Save and open models and trackers."""

from collections.abc import Mapping
from typing import Any

import xarray as xr

from kbfilter.core.errors import InputError
from kbfilter.core.tags import TAGS
from kbfilter.io import files, migrations, objects
from kbfilter.models.given import GaussianModel


def encode(root: Any, code: Mapping[str, Any]) -> xr.Dataset:
    """`code` holds the user's own parts by role. Their functions are left out."""
    return objects.encode(root, {role: part for role, part in _functions(code).items() if type(part) not in TAGS})


def decode(dataset: xr.Dataset, code: Mapping[str, Any]) -> Any:
    plain = migrations.migrated(objects.unpack(dataset), int(dataset.attrs["kbfilter_format"]))
    return objects.build(plain, _functions(code))


def save(path: files.PathLike, kind: str, root: Any, settings: str, code: Mapping[str, Any]) -> None:
    if str(path).lower().endswith(".csv"):
        raise InputError(f"a {kind} cannot be a CSV file; name it .nc")
    files.write(path, [encode(root, code).assign_attrs(files.stamp(kind), settings=settings)])


def _functions(code: Mapping[str, Any]) -> dict[str, Any]:
    noises = {f"{role} covariance": part.noise for role, part in code.items() if isinstance(part, GaussianModel)}
    return {role: getattr(part, "function", part) for role, part in {**code, **noises}.items() if part is not None}
