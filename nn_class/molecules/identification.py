"""Grouping atoms into molecules, by `mol` or by bonds, and identifying the molecules of a type."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from nn_class.arrays import Booleans, Floats, Integers, Labels
from nn_class.errors import UserError
from nn_class.geometry.frame import Frame, get_atom_ids
from nn_class.geometry.pairs import Pairs, iter_pair_blocks

_MAX_BOND_LENGTH = 2.2  # in Å; C-I and S-S are shorter, and O...O in a hydrogen bond is longer
_MAX_XH_LENGTH = 1.6  # of a covalent bond to hydrogen; Si-H is 1.5
_SHORT_XH_LENGTH = 1.18  # C-H, N-H and O-H are shorter
_MAX_MEAN_BOND_COUNT = 12  # per atom; more implies another unit of length
_MAX_MOLECULE_SIZE = 2000  # atoms
_MAX_SINGLE_MOLECULE_SIZE = 300  # for a cell's only molecule; a larger one is a covalent solid
_MIN_ATOM_FRACTION = 0.1  # of a frame; a rarer molecule type is an impurity
_MAX_FRAGMENT_COPIES = 2  # a solvent has more copies
_EQUIVALENCE_TOLERANCE = 0.03  # relative, for bond lengths, in addition to their fluctuation
_SAMPLE_ATOM_COUNT = 20_000  # atoms compared in the search for equivalent types
_BOND_HINT = "Without the column 'mol', molecules are found by bonds, with positions in Å."

type _Formula = tuple[tuple[str, int], ...]  # each species with its atom count


class Molecules(NamedTuple):
    """All molecules of a frame, in ascending order of `ids`."""

    molecule_of_atom: Integers  # (atoms,), indices into `ids`
    ids: Integers  # (molecules,), the `mol`, or the lowest atom id if `is_from_bonds`
    is_from_bonds: bool
    species: list[str]  # sorted
    species_of_atom: Integers  # (atoms,), indices into `species`

    def format_name(self, index: int | np.intp) -> str:
        """Return the name of molecule `index` for messages."""
        return f"{'the molecule of atom' if self.is_from_bonds else 'molecule'} {self.ids[index]}"

    def count_atoms(self, groups: Integers, group_count: int) -> Integers:
        """Return atom counts (molecules, `group_count`), for the atoms' indices `groups`."""
        bins = self.molecule_of_atom * group_count + groups
        return np.bincount(bins, minlength=len(self.ids) * group_count).reshape(-1, group_count)

    def make_formula(self, counts: Integers) -> _Formula:
        """Pair the species with their nonzero `counts`."""
        return tuple((name, int(n)) for name, n in zip(self.species, counts, strict=True) if n)


def find_molecules(frame: Frame) -> Molecules:
    """Group the atoms of `frame` by `mol`, or by bonds (in Å) if `mol` is missing or constant."""
    labels: Labels = np.full(len(frame), "1") if frame.species is None else frame.species
    species, species_of_atom = np.unique(labels, return_inverse=True)
    ids = frame.molecules
    is_from_bonds = ids is None or bool((ids == ids[:1]).all())
    if ids is None or is_from_bonds:
        ids = _label_bonded_atoms(frame, species, species_of_atom)
    ids, molecule_of_atom = np.unique(ids, return_inverse=True)
    return Molecules(molecule_of_atom, ids, is_from_bonds, list(map(str, species)), species_of_atom)


def _label_bonded_atoms(frame: Frame, species: Labels, types: Integers) -> Integers:
    """Return the lowest id in each atom's molecule. H is bonded only to its nearest atom."""
    blocks = []
    for pairs in iter_pair_blocks(frame, _MAX_BOND_LENGTH):
        if len(pairs.i) > _MAX_MEAN_BOND_COUNT * (1 + np.count_nonzero(np.diff(pairs.i))):
            density = f"over {_MAX_MEAN_BOND_COUNT} neighbours within {_MAX_BOND_LENGTH} Å"
            raise UserError(f"the atoms are too close for bond detection: {density}", _BOND_HINT)
        blocks.append((pairs.i, pairs.j, *_find_two_nearest(pairs)))
    if not blocks:
        return get_atom_ids(frame)
    i, j, is_nearest, r1, r2 = map(np.concatenate, zip(*blocks, strict=True))
    atoms, bonded_atoms = i[is_nearest], j[is_nearest]
    # Types do not name elements. In a short bond, hydrogen has the more distant second neighbour.
    r2_of_atom = np.full(len(frame), np.inf)
    r2_of_atom[atoms] = r2
    votes = (r1 < _SHORT_XH_LENGTH) & (r2 >= r2_of_atom[bonded_atoms])
    has_majority = np.bincount(types[atoms], votes, len(species)) > np.bincount(types) / 2
    is_hydrogen = (has_majority | np.isin(species, ("H", "D")))[types]
    if len(species) == 1:  # without types, each atom is classified individually
        is_hydrogen[atoms] = votes
    is_bond = ~(is_hydrogen[i] | is_hydrogen[j])
    is_bond[is_nearest] |= r1 < _MAX_XH_LENGTH
    graph = coo_array((np.ones(is_bond.sum(), bool), (i[is_bond], j[is_bond])), (len(frame),) * 2)
    component_count, components = connected_components(graph, directed=False)
    min_ids = np.full(component_count, np.iinfo(np.int64).max)
    np.minimum.at(min_ids, components, get_atom_ids(frame))
    return np.asarray(min_ids[components])


def _find_two_nearest(pairs: Pairs) -> tuple[Booleans, Floats, Floats]:
    """Return a mask of each atom's shortest pair, and each atom's two shortest distances."""
    starts = np.flatnonzero(np.diff(pairs.i, prepend=-1))
    counts = np.diff(starts, append=len(pairs.i))
    order = np.argsort(np.repeat(starts, counts) * 2 * _MAX_BOND_LENGTH + pairs.distances)
    is_nearest = np.zeros(len(order), bool)
    is_nearest[order[starts]] = True
    r2 = np.append(pairs.distances[order], np.inf)[starts + 1]
    return is_nearest, pairs.distances[is_nearest], np.where(counts > 1, r2, np.inf)


class MoleculeType(NamedTuple):
    """A molecule with `counts[g]` atoms of the species `groups[g]`, which are interchangeable."""

    groups: Sequence[Sequence[str]]
    counts: Sequence[int]

    @classmethod
    def from_formula(cls, formula: _Formula) -> Self:
        """Create a type with one group for each species in `formula`."""
        return cls([[name] for name, _ in formula], [count for _, count in formula])

    def format_group(self, index: int) -> str:
        """Return the name of group `index`, such as "C" or "type 4/5"."""
        name = "/".join(self.groups[index])
        return f"type {name}" if self.groups[index][0].isdecimal() else name

    def format_formula(self) -> str:
        """Return the composition, such as "1 C, 4 H" or "4 of type 1, 2 of type 4/5"."""
        terms = (f"{count} {self.format_group(index)}" for index, count in enumerate(self.counts))
        return ", ".join(terms).replace("type ", "of type ")

    def find_matching_atoms(self, molecules: Molecules) -> Integers:
        """Return atom indices (matches, size), sorted by group, of the `molecules` of this type."""
        groups, _, is_match = self._match_molecules(molecules)
        return _sort_atoms(molecules, is_match, groups)

    def find_validated_atoms(self, molecules: Molecules) -> Integers:
        """Call `find_matching_atoms`; raise UserError if `molecules` has no match or a defect."""
        groups, counts, is_match = self._match_molecules(molecules)
        bond_hint = f" {_BOND_HINT}" if molecules.is_from_bonds else ""
        if len(defects := self._find_defects(counts, is_match)):
            actual = self._replace(counts=counts[defects[0], :-1].tolist())._format_size()
            raise UserError(
                f"{molecules.format_name(defects[0])} has {actual}, not {self._format_size()}",
                f"Write complete molecules, each with a unique 'mol'.{bond_hint}",
            )
        if not is_match.any():
            counts = molecules.count_atoms(molecules.species_of_atom, len(molecules.species))
            actual = self.from_formula(molecules.make_formula(counts[0]))._format_size()
            raise UserError(
                f"no molecule has the {self._format_size()} that the descriptors require; "
                f"{molecules.format_name(0)} has {actual:.300}",
                f"Use the types or element names of the training frames.{bond_hint}",
            )
        return _sort_atoms(molecules, is_match, groups)

    def _format_size(self) -> str:
        size = sum(self.counts)
        return f"{size} {'atoms' if size > 1 else 'atom'} ({self.format_formula()})"

    def _match_molecules(self, molecules: Molecules) -> tuple[Integers, Integers, Booleans]:
        """Return each atom's group, counts (molecules, groups + 1 for others) and matches."""
        group_by_name = {name: index for index, group in enumerate(self.groups) for name in group}
        species_groups = [group_by_name.get(name, len(self.groups)) for name in molecules.species]
        groups = np.array(species_groups, int)[molecules.species_of_atom]
        counts = molecules.count_atoms(groups, len(self.groups) + 1)
        return groups, counts, (counts == [*self.counts, 0]).all(axis=1)

    def _find_defects(self, counts: Integers, is_match: Booleans) -> Integers:
        """Return the molecules that are off by one atom, a large fragment, or several merged.

        A solvent may share species with this type, as methanol does with urea, but it is much
        smaller or has many copies.
        """
        candidates = np.flatnonzero(~is_match & (counts[:, -1] == 0))
        formulas, inverse, frequency = np.unique(
            counts[candidates, :-1], axis=0, return_inverse=True, return_counts=True
        )
        size, sizes = sum(self.counts), formulas.sum(axis=1)
        is_off_by_one = (np.abs(formulas - self.counts).sum(1) == 1) & (frequency <= is_match.sum())
        is_fragment = (formulas <= self.counts).all(axis=1) & (2 * sizes > size)
        is_fragment &= frequency <= _MAX_FRAGMENT_COPIES
        is_multiple = (formulas == np.outer(sizes // size, self.counts)).all(axis=1)
        return candidates.compress((is_off_by_one | is_fragment | is_multiple)[inverse.ravel()])


def _sort_atoms(molecules: Molecules, mask: Booleans, groups: Integers) -> Integers:
    atoms = np.flatnonzero(mask[molecules.molecule_of_atom])
    order = np.lexsort((groups[atoms], molecules.molecule_of_atom[atoms]))
    return atoms[order].reshape(np.count_nonzero(mask), -1)


def select_main_type(frames: Sequence[Molecules]) -> MoleculeType:
    """Return the largest molecule type in all `frames`, or raise UserError if they share none."""
    counters = list(map(_count_formulas, frames))
    sizes = {formula: sum(count for _, count in formula) for formula in counters[0]}
    fractions = {
        formula: max(
            counter[formula] * size / len(molecules.molecule_of_atom)
            for counter, molecules in zip(counters, frames, strict=True)
        )
        for formula, size in sizes.items()
        if 1 < size <= _MAX_MOLECULE_SIZE
        and all(
            counter[formula] > 1 or (counter == {formula: 1} and size <= _MAX_SINGLE_MOLECULE_SIZE)
            for counter in counters
        )
    }
    if not fractions:
        formulas = (formula for counter in counters for formula, _ in counter.most_common(1))
        names = dict.fromkeys(MoleculeType.from_formula(f).format_formula() for f in formulas)
        bond_hint = f" {_BOND_HINT}" if any(frame.is_from_bonds for frame in frames) else ""
        raise UserError(
            f"the files have no molecule of 2 to {_MAX_MOLECULE_SIZE:,} atoms in common; "
            f"their most frequent molecules have: {'; '.join(names):.300}",
            f"Use the same types or element names in all files.{bond_hint}",
        )
    # A solute may be rare in its solvent, but not in its crystal.
    threshold = min(_MIN_ATOM_FRACTION, max(fractions.values()))
    candidates = [(sizes[f], fractions[f], f) for f in fractions if fractions[f] >= threshold]
    return MoleculeType.from_formula(max(candidates)[2])


def _count_formulas(molecules: Molecules) -> Counter[_Formula]:
    counts = molecules.count_atoms(molecules.species_of_atom, max(1, len(molecules.species)))
    rows, frequency = np.unique(counts, axis=0, return_counts=True)
    return Counter(dict(zip(map(molecules.make_formula, rows), frequency.tolist(), strict=True)))


def merge_equivalent_groups(molecule_type: MoleculeType, positions: Floats) -> MoleculeType:
    """Merge groups of `molecule_type` that may be equivalent atoms, like urea's two nitrogens.

    Such atoms have equal first and second neighbour distances in `positions` (molecules, size, 3).
    Merging too many groups only loses detail. Different elements are never merged.
    """
    groups, counts = molecule_type
    positions = positions[:: 1 + len(positions) * positions.shape[1] // _SAMPLE_ATOM_COUNT]
    r = np.array([np.sort(np.linalg.norm(x - x[:, None], axis=2))[:, 1:3] for x in positions])
    group_of_atom = np.repeat(np.arange(len(counts)), counts)
    order = np.lexsort((r.sum(axis=2), np.broadcast_to(group_of_atom, r.shape[:2])))
    r = np.take_along_axis(r, order[..., None], axis=1)
    medians = np.median(r, axis=0)
    tolerances = _EQUIVALENCE_TOLERANCE * medians + r.std(axis=0) / 2
    i, j = np.nonzero((np.abs(medians - medians[:, None]) < tolerances).all(axis=2))
    adjacency = np.zeros((len(counts),) * 2, bool)
    adjacency[group_of_atom[i], group_of_atom[j]] = True
    is_element = np.array([bool(re.fullmatch("[A-Z][a-z]?", group[0])) for group in groups])
    label_count, labels = connected_components(adjacency & ~np.outer(is_element, is_element), False)
    components = [np.flatnonzero(labels == label).tolist() for label in range(label_count)]
    return MoleculeType(
        [[name for index in indices for name in groups[index]] for indices in components],
        [sum(counts[index] for index in indices) for indices in components],
    )
