"""The `Frame` class, its conversion from `ase.Atoms`, and the selection of atoms by type."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from ase import Atoms
lazy from ase.data import chemical_symbols

from nn_class.arrays import Booleans, Floats, Integers, Labels
from nn_class.errors import UserError, quote_text
from nn_class.formats.sidecar import WarningCallback

MAX_COORDINATE = 1e12
MOLECULE_COLUMNS = ("mol", "mol-id")
_TYPE_ARRAYS = ("type", "atomtypes")
_ACCEPTED_DTYPE_KINDS = {float: "f", bool: "b", int: "iufSUO", str: "U"}  # others are converted

type TypeSelection = Iterable[str | int] | str | int


@dataclass(frozen=True, eq=False)
class Frame:
    """The atoms of one frame, in any length unit. Array-likes are converted to arrays.

    Attributes:
        positions: (atoms, 3). They may lie outside the cell.
        cell: (3, 3), one vector per row. The vectors of non-periodic directions are ignored.
        periodic: (3,), or one boolean for all three directions.
        ids: (atoms,), the atom ids for messages. By default, atoms are numbered from 1.
        species: (atoms,) strings: the element if known, otherwise the LAMMPS type. Optional.
        molecules: (atoms,), the molecule id of each atom. Optional.
        types: (atoms,) strings: the LAMMPS type, if `species` holds the element. Optional.

    Raises:
        UserError: If a shape is wrong, a coordinate is not finite, or the cell is singular.
    """

    positions: Floats
    cell: Floats
    periodic: Booleans
    ids: Integers | None = None
    species: Labels | None = None
    molecules: Integers | None = None
    types: Labels | None = None

    def __post_init__(self) -> None:
        self._convert_field("positions", float, None)
        self._convert_field("cell", float, (3, 3))
        self._convert_field("periodic", bool, (3,))
        for name, dtype in (("ids", int), ("species", str), ("molecules", int), ("types", str)):
            if getattr(self, name) is not None:
                self._convert_field(name, dtype, (len(self),))
        minimum, maximum = self.positions.min(initial=0), self.positions.max(initial=0)
        if not -MAX_COORDINATE < minimum <= maximum < MAX_COORDINATE:
            is_valid = (np.abs(self.positions) < MAX_COORDINATE).all(axis=1)
            atom_id = self.get_atom_id(int(is_valid.argmin()))
            message = f"the position of atom {atom_id} is not finite or exceeds {MAX_COORDINATE:g}"
            raise UserError(message, "The simulation may have diverged. Remove this frame.")
        vectors = self.cell[self.periodic]
        if not (np.abs(vectors) < MAX_COORDINATE).all():
            raise UserError("the cell is not finite", "Correct the cell, or remove this frame.")
        if len(vectors) and np.linalg.matrix_rank(vectors, rtol=1e-10) < len(vectors):
            hint = "Specify a cell vector for each periodic direction, or make it non-periodic."
            raise UserError("the periodic cell has no volume", hint)

    def _convert_field(self, name: str, dtype: type, shape: tuple[int, ...] | None) -> None:
        """Convert a field to an array of `shape`, or (atoms, 3). A valid array is not copied."""
        try:
            array = np.asarray(getattr(self, name))
            if array.dtype.kind not in _ACCEPTED_DTYPE_KINDS[dtype]:
                array = array.astype(dtype)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} must be an array of {dtype.__name__}: {error}") from None
        if name == "periodic" and array.ndim == 0:
            array = np.full(3, array)
        if array.shape[1:] == (1,):  # ASE stores some per-atom columns with shape (atoms, 1)
            array = array[:, 0]
        shape = shape or (len(array) if array.ndim else 1, 3)
        if array.shape != shape:
            raise UserError(f"{name} must have shape {shape}, got {array.shape}")
        object.__setattr__(self, name, array)

    def __len__(self) -> int:
        return len(self.positions)

    def get_atom_id(self, atom_index: int) -> int:
        """Look up the id that identifies an atom in messages.

        Args:
            atom_index: The row in `positions`, from 0.

        Returns:
            The entry in `ids`, or ``atom_index + 1`` if `ids` is None.
        """
        return atom_index + 1 if self.ids is None else int(self.ids[atom_index])

    def select_atoms(self, mask: Booleans) -> Frame:
        """Extract a subset of the atoms.

        Args:
            mask: (atoms,), True for the atoms to keep.

        Returns:
            A frame with the same cell, in which the atoms keep their ids.
        """
        arrays = (get_atom_ids(self), self.species, self.molecules, self.types)
        subsets = (None if array is None else array[mask] for array in arrays)
        return Frame(self.positions[mask], self.cell, self.periodic, *subsets)


def get_atom_ids(frame: Frame) -> Integers:
    """Return the atom ids of `frame`, (atoms,), which default to 1, 2, 3, ..."""
    return np.arange(1, len(frame) + 1) if frame.ids is None else frame.ids


def as_frame(atoms: Atoms | Frame, positions_only: bool = False) -> Frame:
    """Convert `atoms` to a `Frame`. `positions_only` saves time by omitting species and types."""
    if isinstance(atoms, Frame):
        return atoms
    if not hasattr(atoms, "get_positions"):
        message = f"atoms must be an ase.Atoms or a Frame, got {type(atoms).__name__}"
        raise UserError(message, "For a file or a list of frames, call classify_frames.")
    arrays: dict[str, Any] = atoms.arrays
    species = types = None
    if not positions_only:
        species = np.array(chemical_symbols)[atoms.numbers]
        types = next((arrays[name].astype(str) for name in _TYPE_ARRAYS if name in arrays), None)
    molecules = next((arrays[name].copy() for name in MOLECULE_COLUMNS if name in arrays), None)
    geometry = atoms.positions.copy(), np.array(atoms.cell), atoms.pbc.copy()
    return Frame(*geometry, arrays.get("id"), species, molecules, types)


def parse_type_names(types: TypeSelection | None) -> tuple[str, ...]:
    """Convert `types`, such as "Fe,Cr", ["Fe", "Cr"], [1, 2] or 1, to strings, and None to ()."""
    if types is None:
        return ()
    items = types if isinstance(types, Iterable) and not isinstance(types, str) else [types]
    names = tuple(" ".join(map(str, items)).replace(",", " ").split())
    if not names:
        raise UserError("the list of types is empty", "List at least one type, or omit types.")
    return names


def select_types(frame: Frame, types: Sequence[str]) -> tuple[Frame, Booleans | slice, set[str]]:
    """Return `frame`'s atoms with `types` (all if empty), their mask, and the types present."""
    if not types:
        return frame, slice(None), set()
    mask, present_types = _compute_type_mask(frame, types)
    return frame.select_atoms(mask), mask, present_types


def _compute_type_mask(frame: Frame, types: TypeSelection) -> tuple[Booleans, set[str]]:
    """Return a mask of the atoms that match `types` (ignoring case), and all types in `frame`."""
    names = parse_type_names(types)
    requested_types = {name.casefold() for name in names}
    mask, present_types = np.zeros(len(frame), bool), set[str]()
    for column in (frame.species, frame.types):
        for name in () if column is None else set(column.tolist()):
            present_types.add(name)
            if name.casefold() in requested_types:
                mask |= column == name
    if len(frame) and not present_types:
        hint = "Write a type or element column. For DCD, XTC or TRR files, pass --topology."
        raise UserError("the atoms have no types", hint)
    # A later frame may add a type, but it cannot switch between numeric and symbolic types.
    if present_types and not {*map(str.isdecimal, present_types)} & {*map(str.isdecimal, names)}:
        raise _make_missing_type_error(names, present_types)
    return mask, present_types


def validate_types_present(
    types: TypeSelection, present_types: Collection[str], warn: WarningCallback
) -> None:
    """Raise `UserError` if `present_types` lacks all `types`, and call `warn` if it lacks some."""
    names, folded_types = parse_type_names(types), {name.casefold() for name in present_types}
    if missing_types := [name for name in names if name.casefold() not in folded_types]:
        error = _make_missing_type_error(missing_types, present_types)
        if len(missing_types) == len(names):
            raise error
        warn(str(error))


def _make_missing_type_error(names: Iterable[str], present_types: Collection[str]) -> UserError:
    hint = f"The available types are: {' '.join(sorted(present_types)[:30]) or 'none'}."
    return UserError(f"no atom has the type {' or '.join(map(quote_text, names))}", hint)
