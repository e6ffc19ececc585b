"""Per-atom structure labels by common neighbour analysis (CNA) of time-averaged positions.

A BCC atom has 14 neighbours: 8 share a six-ring with it, and 6 a four-ring. An A15 atom has 12 with
five-rings, and optionally 2 with six-rings. FCC and HCP atoms have 12, each with 4 common
neighbours joined by 2 bonds; these bonds are adjacent for 6 of the 12 in HCP, and for none in FCC.
By default the cutoff is adaptive (Stukowski, Modelling Simul. Mater. Sci. Eng. 20, 045021 (2012)).

The second neighbours are FCC in cubic diamond, and HCP in hexagonal diamond (Maras et al., Comput.
Phys. Commun. 205, 13 (2016)). Simple cubic has six orthogonal bonds.
"""

import numpy as np
from ase import Atoms
from scipy.spatial import KDTree

BCC, FCC, HCP, A15, OTHER, DIAMOND, HEXAGONAL_DIAMOND, SIMPLE_CUBIC = range(1, 9)
_CLASS_NAMES = ("BCC", "FCC", "HCP", "A15", "other", "diamond", "hexagonal diamond", "simple cubic")
LABEL_BY_NAME = {name: label for label, name in enumerate(_CLASS_NAMES, 1)}
MOLYBDENUM_CUTOFF = 3.75  # Å
_CUTOFF_FACTOR = (1 + 2**0.5) / 2  # midway between the first two FCC shells, in bond lengths


def find_neighbours(atoms: Atoms, neighbour_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of, and vectors to, the `neighbour_count` nearest atoms of each atom.

    The shapes are (len(atoms), neighbour_count) and (len(atoms), neighbour_count, 3). The cell must
    be orthorhombic and large enough for the minimum image convention.
    """
    cell_lengths = atoms.cell.lengths()
    points = atoms.positions % cell_lengths % cell_lengths
    neighbours = KDTree(points, boxsize=cell_lengths).query(points, neighbour_count + 1)[1][:, 1:]
    vectors = points[neighbours] - points[:, None]
    return neighbours, vectors - cell_lengths * np.rint(vectors / cell_lengths)


def compute_cna_labels(atoms: Atoms, cutoff: float | None = None) -> np.ndarray:
    """Return labels from 1 to 8, of shape (len(atoms),). `cutoff` is in Å, or None for adaptive."""
    neighbours, vectors = find_neighbours(atoms, 15)
    labels = _label_metallic_structures(vectors, cutoff)
    labels = np.where(labels == OTHER, _label_diamond_structures(neighbours, vectors), labels)
    return np.where((labels == OTHER) & _is_simple_cubic(vectors), SIMPLE_CUBIC, labels)


def _label_diamond_structures(neighbours: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    first_shell, bonds = neighbours[:, :4], vectors[:, :4]
    is_second_neighbour = first_shell[first_shell] != np.arange(len(first_shell))[:, None, None]
    distances = np.linalg.norm(vectors[:, 3:5], axis=2)
    is_candidate = (is_second_neighbour.sum(axis=2) == 3).all(axis=1) & (
        distances[:, 1] > 1.2 * distances[:, 0]
    )
    second_shell_vectors = (bonds[:, :, None] + bonds[first_shell])[is_candidate][
        is_second_neighbour[is_candidate]
    ].reshape(-1, 12, 3)
    second_shell_labels = _label_metallic_structures(
        second_shell_vectors,
        _CUTOFF_FACTOR * np.linalg.norm(second_shell_vectors, axis=2).mean(axis=1),
    )
    labels = np.full(len(first_shell), OTHER)
    labels[is_candidate] = np.select(
        [second_shell_labels == FCC, second_shell_labels == HCP],
        [DIAMOND, HEXAGONAL_DIAMOND],
        OTHER,
    )
    return labels


def _is_simple_cubic(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors[:, :7], axis=2)
    bonds = vectors[:, :6] / lengths[:, :6, None]
    has_four_right_angles = (np.abs(bonds @ bonds.transpose(0, 2, 1)) < 0.4).sum(axis=2) == 4
    return has_four_right_angles.all(axis=1) & (lengths[:, 6] > 1.1 * lengths[:, :6].mean(axis=1))


def _label_metallic_structures(
    vectors: np.ndarray, cutoff: float | np.ndarray | None
) -> np.ndarray:
    distances = np.linalg.norm(vectors, axis=2)
    if cutoff is None:
        bcc_lattice_constant = (
            distances[:, :8].sum(axis=1) * 2 / 3**0.5 + distances[:, 8:14].sum(axis=1)
        ) / 14
        close_packed_cutoff = _CUTOFF_FACTOR * distances[:, :12].mean(axis=1)
        cutoffs = [close_packed_cutoff, _CUTOFF_FACTOR * bcc_lattice_constant]
    else:
        cutoffs = [np.full(len(vectors), cutoff)]
    pair_distances = np.linalg.norm(vectors[:, :, None] - vectors[:, None], axis=3)
    labels = np.full(len(vectors), OTHER)
    for atom_cutoffs in cutoffs:
        is_neighbour = distances < atom_cutoffs[:, None]
        is_bonded = (
            (pair_distances < atom_cutoffs[:, None, None])
            & (pair_distances > 0)
            & is_neighbour[:, None]
            & is_neighbour[:, :, None]
        )
        matched_labels = _match_cna_signatures(
            is_neighbour.sum(axis=1), is_bonded.astype(np.float32)
        )
        labels = np.where(labels == OTHER, matched_labels, labels)
    return labels


def _match_cna_signatures(coordination: np.ndarray, adjacency: np.ndarray) -> np.ndarray:
    common_counts = adjacency.sum(axis=2)
    degrees = adjacency @ adjacency * adjacency  # bonds between common neighbours
    bond_counts, max_degrees = degrees.sum(axis=2) / 2, degrees.max(axis=2)
    four_ring_counts, five_ring_counts, six_ring_counts = (
        ((common_counts == n) & (bond_counts == n) & (max_degrees == 2)).sum(axis=1)
        for n in (4, 5, 6)
    )
    cna_421_counts, cna_422_counts = (
        ((common_counts == 4) & (bond_counts == 2) & (max_degrees == n)).sum(axis=1) for n in (1, 2)
    )
    has_12_neighbours, has_14_neighbours = coordination == 12, coordination == 14
    masks = {
        BCC: has_14_neighbours & (six_ring_counts == 8) & (four_ring_counts == 6),
        FCC: has_12_neighbours & (cna_421_counts == 12),
        HCP: has_12_neighbours & (cna_421_counts == 6) & (cna_422_counts == 6),
        A15: (five_ring_counts == 12)
        & (has_12_neighbours | (has_14_neighbours & (six_ring_counts == 2))),
    }
    return np.select(list(masks.values()), list(masks), OTHER)
