"""The `molecules` set, which is fitted to any molecule without tuning, and its gradient."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self, override

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.descriptors import base
from nn_class.descriptors.autodiff import Tape
from nn_class.descriptors.molecular.axes import (
    MAX_DEGREE,
    Axis,
    MoleculeShapes,
    centre_molecules,
    find_innermost_group,
    get_group_slices,
    select_axes,
)
from nn_class.geometry.frame import Frame, get_atom_ids
from nn_class.geometry.nearest import find_nearest_neighbours
lazy from nn_class.descriptors.molecular.shells import iter_neighbour_blocks, make_column_names
lazy from nn_class.molecules import coordinates, identification

_SPACING_RANK = 12  # the spacing of a phase is the median distance to this neighbour
_CUTOFF_FACTOR = 1.8  # the cutoff, in spacings of the densest phase
_SAMPLE_ATOM_COUNT = 5000  # approximate number of atoms per frame that the fit examines
_MAX_RADIUS_GROWTH = 1.5  # a molecule that grows by a larger factor may have exchanged atoms


@dataclass(frozen=True)
class MoleculeDescriptors(base.FittedDescriptors):
    """A row for each molecule of one type, in ascending order of `mol`. Others have no row.

    Attributes:
        groups, counts: The molecule has `counts[g]` atoms of the species `groups[g]`.
        centre: Index of the group whose mean position is the molecule's centre.
        axes: The multipoles that define its orientation.
        cutoff: The maximum distance between centres, in the frame's unit of length.
    """

    name = "molecules"
    row_name = "molecules"

    groups: Sequence[Sequence[str]]
    counts: Sequence[int]
    centre: int
    axes: Sequence[Axis]
    cutoff: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(map(tuple, self.groups)))
        object.__setattr__(self, "counts", tuple(self.counts))
        object.__setattr__(self, "axes", tuple(map(Axis._make, self.axes)))
        integers = [self.centre, *self.counts, *(n for axis in self.axes for n in axis[:3])]
        if not (
            all(isinstance(value, int) and value >= 0 for value in integers)
            and len(self.counts) == len(self.groups)
            and all((*self.counts, *self.groups))
            and max([self.centre, *(axis.group for axis in self.axes)]) < len(self.groups)
            and all(1 <= axis.degree <= MAX_DEGREE and axis.size > 0 for axis in self.axes)
            and self.cutoff > 0
        ):
            raise ValueError("groups, counts, centre, axes and cutoff are inconsistent")

    @classmethod
    def from_frames(
        cls, frames: Sequence[Frame], error_contexts: Sequence[base.ErrorContext] = ()
    ) -> Self:
        """Fit to the largest molecule in all `frames`; `error_contexts` locate their errors."""
        molecules = []
        for frame, context in zip_longest(frames, error_contexts):
            with (context or nullcontext)():
                molecules.append(identification.find_molecules(frame))

        def unwrap_frames(molecule_type: identification.MoleculeType) -> list[Floats]:
            atom_indices = map(molecule_type.find_matching_atoms, molecules)
            return list(map(coordinates.unwrap_molecules, frames, atom_indices, strict=True))

        main_type = identification.select_main_type(molecules)
        sample = _sample_positions(unwrap_frames(main_type))
        groups, counts = main_type = identification.merge_equivalent_groups(main_type, sample)
        positions = unwrap_frames(main_type)
        sample = _sample_positions(positions)
        centre = find_innermost_group(sample, counts)
        shapes = MoleculeShapes(centre_molecules(sample, counts, centre)[1], counts)
        centres = [centre_molecules(x, counts, centre)[0] for x in positions]
        centre_frames = map(coordinates.make_centre_frame, frames, centres, strict=True)
        cutoff = float(f"{_CUTOFF_FACTOR * min(map(_compute_spacing, centre_frames)):.2g}")
        return cls(groups, counts, centre, select_axes(shapes), cutoff)

    @property
    @override
    def columns(self) -> tuple[str, ...]:
        return make_column_names(len(self.axes))

    @property
    @override
    def summary(self) -> str:
        molecule = identification.MoleculeType(self.groups, self.counts)
        axes = [f"degree {a.degree} from {molecule.format_group(a.group)}" for a in self.axes]
        return (
            f"Molecule: {molecule.format_formula()}. Other molecules get structure 0.\n"
            f"Centre: {molecule.format_group(self.centre)}. Axes: {', '.join(axes) or 'none'}. "
            f"Cutoff: {self.cutoff:g}."
        )

    @override
    def compute(self, frame: Frame) -> base.Rows:
        atoms = self.find_member_atoms(frame)
        values, row_of_atom = np.zeros((len(atoms), len(self.columns))), np.full(len(frame), -1)
        row_of_atom[atoms] = np.arange(len(atoms))[:, None]
        if len(atoms):
            centres, offsets = self.locate_molecules(frame, atoms)
            axes = list(map(MoleculeShapes(offsets, self.counts).compute_orientation, self.axes))
            for block in iter_neighbour_blocks(centres, self.cutoff):
                values[block.rows] = block.compute_sums(axes)
        return base.Rows(values, row_of_atom)

    @property
    def differentiate(self) -> base.GradientEvaluator:
        """A new evaluator for the frames of one run, which caches the molecules' atoms."""
        return _MoleculeEvaluator(self)

    @override
    def augment_frame(
        self, frame: Frame, is_crystal: bool, rng: np.random.Generator
    ) -> list[Frame]:
        atoms, spacing = self.find_member_atoms(frame), self.cutoff / _CUTOFF_FACTOR
        bulk = coordinates.displace_molecules(frame, atoms, spacing, rng)
        source = coordinates.displace_molecules(frame, atoms, spacing, rng)
        frames = [bulk, coordinates.sample_sphere(source, atoms.shape[1], spacing, rng)]
        if not is_crystal:  # a liquid class also represents dissolved molecules
            frames.append(coordinates.sample_solution(source, atoms.shape[1], rng))
        return frames

    def locate_molecules(self, frame: Frame, atoms: Integers) -> tuple[Frame, Floats]:
        """Return the centres of molecules `atoms` in `frame`, and offsets (3, size, molecules)."""
        positions = coordinates.unwrap_molecules(frame, atoms)
        centres, offsets = centre_molecules(positions, self.counts, self.centre)
        ids = get_atom_ids(frame)[atoms[:, 0]]
        return coordinates.make_centre_frame(frame, centres, ids), offsets

    def find_member_atoms(self, frame: Frame) -> Integers:
        """Return the atom indices in `frame` of this type, (molecules, size), sorted by group."""
        if not len(frame):
            return np.zeros((0, sum(self.counts)), int)
        molecules = identification.find_molecules(frame)
        return identification.MoleculeType(self.groups, self.counts).find_validated_atoms(molecules)


def _sample_positions(positions: Sequence[Floats]) -> Floats:
    return np.concatenate([x[:: 1 + x.size // (3 * _SAMPLE_ATOM_COUNT)] for x in positions])


def _compute_spacing(centres: Frame) -> float:
    rank = _SPACING_RANK if centres.periodic.any() else min(_SPACING_RANK, len(centres) - 1)
    neighbours = find_nearest_neighbours(centres, rank)
    distances = np.linalg.norm(neighbours.vectors[:, -1, ~neighbours.is_isolated], axis=0)
    return neighbours.length_scale * float(np.median(distances))


class _MoleculeEvaluator:
    """The gradient evaluator, which traces the formulas of `compute`."""

    def __init__(self, descriptors: MoleculeDescriptors) -> None:
        self._descriptors, self._radius = descriptors, 0.0
        self._topology: list[Any] = []
        self._atoms: Integers = np.zeros((0, 0), int)

    def __call__(self, frame: Frame) -> tuple[Floats, base.BackwardFunction]:
        descriptors, (centres, offsets) = self._descriptors, self._locate_molecules(frame)
        atoms = self._atoms
        leaf: Any = Tape().record(offsets)
        shapes = MoleculeShapes(leaf, descriptors.counts)
        axes: list[Any] = list(map(shapes.compute_orientation, descriptors.axes))
        values, block_backwards = np.zeros((len(atoms), len(descriptors.columns))), []
        for block in iter_neighbour_blocks(centres, descriptors.cutoff):
            values[block.rows], backward_block = block.trace_sums([axis.value for axis in axes])
            block_backwards.append(backward_block)

        def backward(grad_rows: Floats) -> base.Gradient:
            grad_axes = [np.zeros(axis.shape) for axis in axes]
            grad_centres, grad_strain = np.zeros((len(atoms), 3)), np.zeros((3, 3))
            for backward_block in block_backwards:
                grad_strain += backward_block(grad_rows, grad_axes, grad_centres)
            grad: Floats = np.zeros(offsets.shape)  # with respect to `offsets`
            if axes:
                (grad,) = leaf.tape.backward(np.concatenate(axes), np.concatenate(grad_axes), leaf)
            grad_strain += offsets.reshape(3, -1) @ grad.reshape(3, -1).T
            grad_positions = np.zeros((len(frame), 3))
            grad_positions[atoms] = grad.T
            group = atoms[:, get_group_slices(descriptors.counts)[descriptors.centre]]
            grad_positions[group] += (grad_centres - grad.sum(axis=1).T)[:, None] / group.shape[1]
            return base.Gradient(grad_positions, grad_strain)

        return values, backward

    def _locate_molecules(self, frame: Frame) -> tuple[Frame, Floats]:
        """Reuse the cached atom indices, unless the topology changed or a molecule has grown."""
        topology: list[Any] = [len(frame), frame.species, frame.molecules]
        if self._topology and all(map(np.array_equal, topology, self._topology, strict=True)):
            centres, offsets = self._descriptors.locate_molecules(frame, self._atoms)
            if np.linalg.norm(offsets, axis=0).max() <= _MAX_RADIUS_GROWTH * self._radius:
                return centres, offsets
        self._atoms = self._descriptors.find_member_atoms(frame)
        centres, offsets = self._descriptors.locate_molecules(frame, self._atoms)
        self._topology = list(map(np.copy, topology))
        self._radius = np.linalg.norm(offsets, axis=0).max()
        return centres, offsets
