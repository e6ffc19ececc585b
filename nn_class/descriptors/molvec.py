"""The point and point-vector symmetry functions of molvec_lib."""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from nn_class.arrays import Booleans, Floats, Integers
from nn_class.descriptors.base import Descriptors, Rows
from nn_class.descriptors.switching import compute_switch_values
from nn_class.errors import UserError
from nn_class.formats.molvec_input import SymmetryFunction
from nn_class.geometry.cell import Lattice
from nn_class.geometry.frame import Frame, get_atom_ids
from nn_class.geometry.pairs import iter_pair_blocks
from nn_class.molecules.coordinates import make_centre_frame, unwrap_molecules

_MIN_EXPONENT = -700.0  # exp is slow where it underflows
_SAMPLE_SIZE, _MAX_SAMPLED_ATOMS = 25, 200  # molecules, and atoms each, checked for equivalence
_EQUIVALENCE_TOLERANCE = 0.08  # relative, for the distances from two atoms to all others


class MolvecResult(NamedTuple):
    """The molecules of a frame, in ascending order of the id of their centre atoms."""

    values: Floats  # (molecules, functions)
    row_of_atom: Integers  # (atoms,), -1 in a molecule without a centre atom
    centres: Frame  # the centre atoms
    neighbour_counts: Integers  # (molecules,), the number of terms in each sum
    molecule_sizes: Integers  # (atoms,), the atom count of each atom's molecule


@dataclass(frozen=True)
class MolvecDescriptors(Descriptors):
    """For each function g and molecule, the sum of f(r) g over the molecules within `cutoff`.

    r is the distance between atoms of the type `centre`. f falls as a half cosine from 1 at
    `fade_start` to 0 at `cutoff`. The species of a frame are its atom types.
    """

    name = "molvec"
    row_name = "molecules"

    functions: tuple[SymmetryFunction, ...]
    centre: str
    fade_start: float
    cutoff: float

    @property
    @override
    def columns(self) -> tuple[str, ...]:
        return tuple(f"G{index + 1}" for index in range(len(self.functions)))

    @property
    def _vectors(self) -> list[tuple[str, str]]:
        return list(dict.fromkeys(g.vector for g in self.functions if g.vector))

    @override
    def compute(self, frame: Frame) -> Rows:
        return Rows(*self.evaluate_frame(frame)[:2])

    def evaluate_frame(self, frame: Frame) -> MolvecResult:
        """Compute the descriptors of `frame`, and the other quantities that molvec_lib writes."""
        molecules = _TypedMolecules(frame, self.centre)
        directions = {vector: molecules.compute_directions(*vector) for vector in self._vectors}
        atoms = molecules.centre_atoms
        centres = make_centre_frame(frame, frame.positions[atoms], get_atom_ids(frame)[atoms])
        values, counts = np.zeros((len(atoms), len(self.functions))), np.zeros(len(atoms), int)
        # The margin includes a pair exactly at the cutoff, regardless of rounding.
        for i, j, _, distances in iter_pair_blocks(centres, self.cutoff * (1 + 1e-12)):
            starts = np.flatnonzero(np.diff(i, prepend=-1))
            cosines = {
                vector: np.einsum("cp,cp->p", u.take(i, axis=1), u.take(j, axis=1))
                for vector, u in directions.items()
            }
            terms = np.empty((len(self.functions), len(i)))
            for row, g in zip(terms, self.functions, strict=True):
                _evaluate_function(g, cosines[g.vector] if g.vector else distances, out=row)
            if self.fade_start < self.cutoff:
                terms *= compute_switch_values(distances, self.fade_start, self.cutoff)
            values[i[starts]] = np.add.reduceat(terms, starts, axis=1).T
            counts[i[starts]] = np.diff(starts, append=len(i))
        return MolvecResult(values, molecules.row_of_atom, centres, counts, molecules.sizes)

    def find_ambiguous_vectors(self, frame: Frame) -> list[tuple[str, str]]:
        """Return the vectors whose functions change if equivalent atoms in `frame` swap labels."""
        molecules = _TypedMolecules(frame, self.centre)
        signed_vectors = {
            g.vector for g in self.functions if g.kappa is None and g.rs != 0 and not g.sign_free
        }
        atoms = molecules.sample_largest_molecules()
        if not 2 < atoms.shape[1] <= _MAX_SAMPLED_ATOMS:
            return []
        is_equivalent, ambiguous_vectors = _find_equivalents(unwrap_molecules(frame, atoms)), []
        for vector in self._vectors:
            is_end = np.isin(atoms[0], list(map(molecules.find_first_atoms, vector)))
            is_reversible = vector in signed_vectors and is_equivalent[is_end][:, is_end].any()
            if is_reversible or is_equivalent[is_end][:, ~is_end].any():
                ambiguous_vectors.append(vector)
        return ambiguous_vectors


def _evaluate_function(function: SymmetryFunction, x: Floats, out: Floats) -> None:
    if function.kappa is not None:
        np.cos(np.multiply(x, function.kappa, out=out), out=out)
        return
    np.subtract(np.abs(x) if function.sign_free else x, function.rs, out=out)
    out *= out
    out *= -function.eta
    np.exp(np.clip(out, _MIN_EXPONENT, -_MIN_EXPONENT / 2, out=out), out=out)


def _find_equivalents(positions: Floats) -> Booleans:
    """Mark atom pairs (size, size) with equal sorted distances, in (molecules, size, 3)."""
    distances = np.linalg.norm(positions[:, None] - positions[:, :, None], axis=3)
    medians = np.median(np.sort(distances), axis=0)
    is_close = np.abs(medians - medians[:, None]) <= _EQUIVALENCE_TOLERANCE * medians
    return np.asarray(is_close.all(axis=2) & ~np.eye(len(medians), dtype=bool))


class _TypedMolecules:
    """The molecules that have an atom of the centre type, in ascending order of that atom's id."""

    def __init__(self, frame: Frame, centre_type: str) -> None:
        if frame.molecules is None or frame.species is None:
            raise UserError("the atoms have no molecule ids or no types", "Add the column 'mol'.")
        self._frame, self._types, self._molecule_ids = frame, frame.species, frame.molecules
        self._id_order = np.argsort(get_atom_ids(frame), kind="stable")
        self.centre_atoms = centre_atoms = self._find_atoms(centre_type)
        _, inverse, counts = np.unique(frame.molecules, return_inverse=True, return_counts=True)
        rows = np.full(len(counts), -1)
        rows[inverse[centre_atoms]] = np.arange(len(centre_atoms))
        self.row_of_atom, self.sizes = rows[inverse], counts[inverse]
        is_duplicate = self.row_of_atom[centre_atoms] != np.arange(len(centre_atoms))
        if is_duplicate.any():
            message = f"has more than one atom of the centre type {centre_type}"
            hint = "Choose a type that occurs once per molecule, and give each a unique 'mol'."
            raise self._make_error(is_duplicate.argmax(), message, hint)

    def find_first_atoms(self, atom_type: str) -> Integers:
        """Return the atom of `atom_type` with the lowest id in each molecule, (molecules,)."""
        atoms = self._find_atoms(atom_type)
        atoms = atoms[self.row_of_atom[atoms] >= 0]
        rows, first_indices = np.unique(self.row_of_atom[atoms], return_index=True)
        if len(rows) < len(self.centre_atoms):
            row = np.setdiff1d(np.arange(len(self.centre_atoms)), rows)[0]
            message = f"has no atom of type {atom_type}, which a vector needs"
            raise self._make_error(row, message, "Check 'vec_id', and that no atoms are missing.")
        return np.asarray(atoms[first_indices])

    def compute_directions(self, start_type: str, end_type: str) -> Floats:
        """Return unit vectors from `start_type` to `end_type`, (3, molecules)."""
        start, end = self._frame.positions[list(map(self.find_first_atoms, (start_type, end_type)))]
        vectors = Lattice(self._frame).apply_minimum_image(end - start)
        lengths = np.linalg.norm(vectors, axis=1)
        if not lengths.all():
            message = f"has its atoms of types {start_type} and {end_type} at the same position"
            raise self._make_error(lengths.argmin(), message, "Choose other types in 'vec_id'.")
        return np.ascontiguousarray(vectors.T / lengths)

    def sample_largest_molecules(self) -> Integers:
        """Return atom indices (molecules, size), sorted by type within each molecule."""
        sizes = self.sizes[self.centre_atoms]
        rows = np.flatnonzero(sizes == sizes.max(initial=0))[:_SAMPLE_SIZE]
        atoms = self._id_order[np.isin(self.row_of_atom[self._id_order], rows)]
        order = np.lexsort((self._types[atoms], self.row_of_atom[atoms]))
        return atoms[order].reshape(len(rows), sizes.max(initial=0))

    def _find_atoms(self, atom_type: str) -> Integers:
        atoms: Integers = self._id_order[(self._types == atom_type)[self._id_order]]
        return atoms

    def _make_error(self, row: int | np.intp, message: str, hint: str) -> UserError:
        return UserError(f"molecule {self._molecule_ids[self.centre_atoms[row]]} {message}", hint)
