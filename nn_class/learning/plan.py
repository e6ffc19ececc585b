"""The training plan: the classes, atom groups and labelled frames derived from a user's sources."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nn_class.arrays import Floats
from nn_class.descriptors.base import Descriptors, FittedDescriptors
from nn_class.descriptors.chemical_order import ChemicalOrderDescriptors
from nn_class.errors import UserError
from nn_class.formats.names import validate_class_names
from nn_class.geometry.displacement import compute_bond_length
from nn_class.geometry.frame import Frame
from nn_class.learning import augmentation
from nn_class.learning.augmentation import CellGroups, LabelledFrame
from nn_class.learning.background_data import load_background_samples, load_background_structures
from nn_class.learning.sources import HOLDOUT_INTERVAL, ClassSource, is_alloy
from nn_class.structures.clusters import is_crystal_name

type _KeyedFingerprints = list[tuple[Floats, int]]

BACKGROUND_CLASS = "other"
_ROWS_PER_CLASS = 12_000
_MIN_AUGMENTED_COPIES = 16  # per source, for a descriptor set that augments frames itself
_LATTICE_TOLERANCE = 0.026  # L10 differs from FCC by 0.021, and the Laves phases by 0.031
# Values of `max_overlap`. A matching class dominates a standard crystal, but not the many liquid
# rows; and a random crystal that overlaps a class even slightly is that class under strain.
_CRYSTAL_OVERLAP, _BOUNDARY_OVERLAP, _DEFAULT_OVERLAP = 0.3, 0.6, 0.05


class AtomGroup(NamedTuple):
    """Atoms of one origin, which are all kept or all excluded.

    Attributes:
        label: Class index.
        max_overlap: The group is excluded if a larger fraction resembles another named class.
        min_rows, max_rows: The training rows are repeated or subsampled to lie in this range.
        is_crystal: If false, only simulated classes can overlap with the group.
        structure_id: Shared by the groups of one structure, from 1; 0 for an unnamed structure.
    """

    name: str
    label: int
    max_overlap: float = 1.0
    max_rows: int = 20_000
    min_rows: int = 0
    is_crystal: bool = True
    structure_id: int = 0

    @property
    def is_user_supplied(self) -> bool:
        """Whether the atoms come from a user's source, and so are never excluded."""
        return self.max_overlap >= 1


class TrainingPlan:
    """The classes, groups and samples for `sources`. All workers build identical plans.

    Attributes:
        cells: The sources that are augmented as unit cells.
        background_label: Index of the class `other`; out of range if there are no cells.
        is_simulated: Whether each class has a source with thermal motion, shape (class_count,).
    """

    def __init__(self, sources: Sequence[ClassSource], descriptors: Descriptors) -> None:
        self.cells = [source for source in sources if source.is_unit_cell(descriptors)]
        self.classes = validate_class_names(list(dict.fromkeys(source.name for source in sources)))
        self.background_label = len(self.classes)
        if self.cells:
            if BACKGROUND_CLASS not in map(str.lower, self.classes):
                self.classes += (BACKGROUND_CLASS,)
            self.background_label = list(map(str.lower, self.classes)).index(BACKGROUND_CLASS)
        if len(self.classes) < 2:
            hint = "Add a second class, such as melt=melt.dump, or pass a crystal's unit cell."
            raise UserError(f"at least two classes are required, got only {self.classes[0]}", hint)
        self.groups: list[AtomGroup] = []
        self.samples: list[LabelledFrame] = []
        self.is_simulated = np.zeros(len(self.classes), bool)
        self._with_species = isinstance(descriptors, ChemicalOrderDescriptors)
        # Without random species, the network would separate an element from a compound by the
        # species alone. That is intended only if one of the sources is a random alloy.
        self._has_random_elements = self._with_species and not any(
            is_alloy(source.first_frame) and not source.is_ordered for source in sources
        )
        self._class_lattices: _KeyedFingerprints = []  # with class indices
        self._structure_lattices: _KeyedFingerprints = []  # with structure ids
        self._structure_count, self._rng = 0, np.random.default_rng(0)
        for cell in self.cells:
            with cell.locate_errors():
                augmentation.validate_unit_cell(cell.first_frame)
            if not (self._with_species and cell.is_ordered):  # the cell represents any material
                self._class_lattices.append((cell.fingerprint, self.classes.index(cell.name)))
        source_counts = Counter(source.name for source in sources)
        for source in sources:
            row_count = _ROWS_PER_CLASS // source_counts[source.name]
            if source in self.cells:
                self._add_cell(source, row_count)
            else:
                self._add_frames(source, row_count, descriptors)
            if source not in self.cells or source.thermal_amplitude:
                self.is_simulated[self.classes.index(source.name)] = True
        if self.cells:
            self._add_background()

    def get_group_field(self, name: str) -> NDArray[Any]:
        """Return the attribute `name` of each group, with shape (group_count,)."""
        return np.array([getattr(group, name) for group in self.groups])

    def _find_label(self, fingerprint: Floats | None) -> int:
        return _match_lattice(fingerprint, self._class_lattices, self.background_label)

    def _assign_structure_id(self, fingerprint: Floats | None) -> int:
        """Return the id of the structure with this lattice. Without a match, create a new id."""
        new_id = self._structure_count + 1
        structure_id = _match_lattice(fingerprint, self._structure_lattices, new_id)
        if structure_id == new_id:
            self._structure_count = new_id
            if fingerprint is not None:
                self._structure_lattices.append((fingerprint, new_id))
        return structure_id

    def _add_cell(self, cell: ClassSource, row_count: int) -> None:
        label, alloy_label = self.classes.index(cell.name), self._find_label(cell.fingerprint)
        background, alloy_id = self.background_label, self._assign_structure_id(cell.fingerprint)
        groups = CellGroups(*range(len(self.groups), len(self.groups) + len(CellGroups._fields)))
        self.groups += [
            AtomGroup(cell.name, label, max_rows=2 * row_count),
            AtomGroup("", background, _CRYSTAL_OVERLAP, row_count // 8, is_crystal=False),
            AtomGroup("", alloy_label, _CRYSTAL_OVERLAP, row_count // 2, structure_id=alloy_id),
            AtomGroup("", alloy_label, _BOUNDARY_OVERLAP, row_count // 3),
        ]
        self.samples += augmentation.generate_cell_samples(
            cell, groups, row_count, self._with_species, self._rng
        )

    def _add_frames(self, source: ClassSource, row_count: int, descriptors: Descriptors) -> None:
        group, label = len(self.groups), self.classes.index(source.name)
        # Repeat a short trajectory's rows, or cells and background frames would outnumber them.
        min_rows = row_count if self.cells else 0
        if isinstance(descriptors, FittedDescriptors):
            min_rows = min_rows or row_count // 3
            self._add_augmented_frames(source, group, descriptors)
        self.groups.append(AtomGroup(source.name, label, max_rows=2 * row_count, min_rows=min_rows))
        for frame_number, frame in source.frames.items():
            context = partial(source.locate_errors, frame_number)
            frame = self._randomize_element(frame) if self._has_random_elements else frame
            self.samples.append(
                LabelledFrame(frame, group, source.is_held_out(frame_number), context)
            )

    def _add_augmented_frames(
        self, source: ClassSource, group: int, descriptors: FittedDescriptors
    ) -> None:
        """Add perturbed copies of the training frames, for conditions that were not simulated."""
        is_crystal = is_crystal_name(source.name)
        frame_numbers = [
            frame_number for frame_number in source.frames if not source.is_held_out(frame_number)
        ]
        copy_count = max(len(frame_numbers), _MIN_AUGMENTED_COPIES)
        for index, frame_number in enumerate(np.resize(frame_numbers, copy_count)):
            context = partial(source.locate_errors, frame_number)
            with context():
                frames = descriptors.augment_frame(
                    source.frames[frame_number], is_crystal, self._rng
                )
            if source.frame_count == 1 and index % HOLDOUT_INTERVAL == 0:
                self.samples.append(LabelledFrame(frames[0], group, True, context))
            else:
                self.samples += [LabelledFrame(frame, group, False, context) for frame in frames]

    def _add_background(self) -> None:
        bond_length = float(np.mean([compute_bond_length(cell.first_frame) for cell in self.cells]))
        compound_groups = set[int]()
        for sample in load_background_samples(bond_length, len(self.groups)):
            self.samples.append(sample._replace(frame=self._randomize_element(sample.frame)))
            if self._with_species and is_alloy(sample.frame):
                compound_groups.add(int(np.max(sample.groups)))
        for name, is_crystal, fingerprint in load_background_structures():
            max_overlap, structure_id = _DEFAULT_OVERLAP, 0
            if fingerprint is not None:
                lattice = None if len(self.groups) in compound_groups else fingerprint
                max_overlap, structure_id = _CRYSTAL_OVERLAP, self._assign_structure_id(lattice)
            if not is_crystal:
                structure_id = self._assign_structure_id(None)
            group = AtomGroup(name, self._find_label(fingerprint), max_overlap)
            self.groups.append(group._replace(is_crystal=is_crystal, structure_id=structure_id))

    def _randomize_element(self, frame: Frame) -> Frame:
        if self._with_species and not is_alloy(frame):
            return augmentation.randomize_species(frame, self._rng)
        return frame


def _match_lattice(fingerprint: Floats | None, references: _KeyedFingerprints, default: int) -> int:
    """Return the key of the closest reference within `_LATTICE_TOLERANCE`, or else `default`."""
    if fingerprint is None:
        return default
    deviations = [(np.abs(fingerprint / reference - 1).max(), key) for reference, key in references]
    return min([*deviations, (_LATTICE_TOLERANCE, default)])[1]
