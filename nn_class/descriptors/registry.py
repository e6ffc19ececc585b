"""The built-in descriptor sets, looked up by name or restored from a sidecar."""

import os
from typing import Any

from nn_class.descriptors.base import Descriptors, FittedDescriptors
from nn_class.descriptors.chemical_order import ChemicalOrderDescriptors
from nn_class.descriptors.local_order import LocalOrderDescriptors
from nn_class.descriptors.molecular import MoleculeDescriptors
from nn_class.descriptors.prl import PrlDescriptors
from nn_class.descriptors.scale_free import ScaleFreeDescriptors
from nn_class.errors import StrPath, UserError
from nn_class.formats.sidecar import (
    SIDECAR_SUFFIXES,
    Sidecar,
    find_sidecar,
    get_sidecar_path,
    read_sidecar,
)

DESCRIPTOR_SETS: dict[str, type[Descriptors]] = {
    ScaleFreeDescriptors.name: ScaleFreeDescriptors,
    LocalOrderDescriptors.name: LocalOrderDescriptors,
    ChemicalOrderDescriptors.name: ChemicalOrderDescriptors,
    PrlDescriptors.name: PrlDescriptors,
    MoleculeDescriptors.name: MoleculeDescriptors,
}
UNFITTED_NAMES = [n for n, cls in DESCRIPTOR_SETS.items() if FittedDescriptors not in cls.mro()]
_SOURCE_HINT = (
    f"Give {', '.join(map(repr, UNFITTED_NAMES))}, or a table from 'describe' or its sidecar."
)


def get_fitted_class(name: object) -> type[FittedDescriptors] | None:
    """Return the built-in set called `name` if it must be fitted to frames, else None."""
    cls = DESCRIPTOR_SETS.get(name.lower()) if isinstance(name, str) else None
    return cls if cls and issubclass(cls, FittedDescriptors) else None


def resolve_descriptors(source: Descriptors | StrPath) -> tuple[Descriptors, Sidecar]:
    """Return the set that `source` specifies, and the sidecar it came from or an empty one.

    Args:
        source: A set, the name of a built-in set, a sidecar, or a file that has a sidecar.

    Raises:
        UserError: If `source` specifies no set, or a custom set has the name of a built-in one.
    """
    if isinstance(source, Descriptors):
        name = source.get_settings()["set"]
        if DESCRIPTOR_SETS.get(name, type(source)) is not type(source):
            raise UserError(f"the name {name!r} is reserved for a built-in set", "Rename your set.")
        return source, Sidecar()
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"descriptors must be a set, a name or a path, got {source!r}", _SOURCE_HINT
        )
    if get_fitted_class(source):
        message = f"the descriptors {source!r} depend on the frames that they were fitted to"
        raise UserError(message, "Give the training table, or its sidecar.")
    if str(source).lower() in UNFITTED_NAMES:
        return DESCRIPTOR_SETS[str(source).lower()](), Sidecar()
    sidecar = find_sidecar(source, lambda _: None) if os.path.isfile(source) else Sidecar()
    if sidecar.digest is None:  # explicit settings stay valid if the table changes or is deleted
        paths = [get_sidecar_path(source, suffix) for suffix in SIDECAR_SUFFIXES[::-1]]
        if existing_paths := [path for path in (*paths, source) if os.path.exists(path)]:
            sidecar = read_sidecar(existing_paths[0])
    if sidecar.descriptors is None:
        raise UserError("no descriptor settings are recorded under this name", _SOURCE_HINT, source)
    return restore_descriptors(sidecar.descriptors, source), sidecar


def restore_descriptors(settings: dict[str, Any], path: StrPath | None) -> Descriptors:
    """Create the built-in set that `settings` record; errors name the file `path`."""
    if (cls := DESCRIPTOR_SETS.get(settings["set"])) is None:
        message = f"the descriptors {settings['set']!r} are not built in"
        raise UserError(message, "Pass a custom set as descriptors= in Python.", path)
    try:
        descriptors = cls(**settings["parameters"])
        if descriptors.get_settings() != settings:
            raise ValueError("'parameters' must contain every parameter of the set")
    except (TypeError, ValueError) as error:
        raise UserError(
            f"the descriptor settings are invalid ({error})", _SOURCE_HINT, path
        ) from None
    return descriptors
