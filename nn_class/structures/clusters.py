"""Connected clusters of crystalline atoms or molecules, as used to follow nucleation."""

import re
from collections.abc import Sequence

import numpy as np

from nn_class.arrays import Integers
from nn_class.errors import UserError, quote_text
from nn_class.formats.names import find_name_index
from nn_class.geometry.cell import Lattice
from nn_class.geometry.components import compute_cluster_ids
from nn_class.geometry.frame import Frame
from nn_class.geometry.nearest import NearestNeighbourSearch
from nn_class.parallel import Communicator
from nn_class.validation import as_sequence, validate_float

_NON_CRYSTAL_PATTERN = re.compile(
    r"others?|liq(uid)?|melt|molten|fluid|gas|vapou?r|solution|dis(order(ed)?)?|amorphous|glassy?",
    re.IGNORECASE,
)
# (k, factor): the default cutoff is factor times the median distance to the k-th neighbour. For
# atoms it lies after the first shell of FCC, HCP, diamond and simple cubic, and BCC's second.
_ATOM_CUTOFF_RULE = 4, 1.35
_MOLECULE_CUTOFF_RULE = 12, 1.1  # distances between molecular centres are strongly anisotropic


def is_crystal_name(name: str) -> bool:
    """Return whether the class `name` is not a usual name of a disordered phase."""
    return not _NON_CRYSTAL_PATTERN.fullmatch(name)


class ClusterCriterion:
    """Connects rows of `cluster_classes` within `cutoff`, in the frame's unit of length.

    By default the crystals are inferred from the names `classes`, and the cutoff from each frame.

    Attributes:
        crystal_classes: Sorted indices of the classes that form clusters.
    """

    def __init__(
        self, classes: Sequence[str], cluster_classes: Sequence[str] | None, cutoff: float | None
    ) -> None:
        if cutoff is not None:
            cutoff = validate_float("the cluster cutoff", cutoff, greater_than=0)
        hint = f"Choose among {', '.join(classes)} with --cluster-classes (cluster_classes=)."
        if cluster_classes is None:
            indices = {index for index, name in enumerate(classes) if is_crystal_name(name)}
            if len(indices) in (0, len(classes)):
                raise UserError("cannot infer the crystal classes from the class names", hint)
        else:
            indices, normalised_names = set(), [re.sub("[-_]", " ", name) for name in classes]
            for name in map(str, as_sequence(cluster_classes)):
                if (index := find_name_index(name, classes)) is None:
                    index = find_name_index(re.sub("[-_]", " ", name), normalised_names)
                if index is None:
                    raise UserError(f"the network has no class {quote_text(name)}", hint)
                indices.add(index)
        self.crystal_classes, self._cutoff = sorted(indices), cutoff

    def label_clusters(
        self, frame: Frame, predictions: Integers, row_of_atom: Integers | None, comm: Communicator
    ) -> Integers:
        """Return each row's cluster id from 1 by decreasing size, or 0, with shape (row_count,).

        Args:
            frame: The classified atoms.
            predictions: Predicted class index of each row, shape (row_count,).
            row_of_atom: Row index of each atom or -1; None if each atom is one row.
            comm: Workers that share the frame.
        """
        row_count = len(predictions)
        cluster_ids = np.zeros(row_count, np.int64)
        is_crystal = np.isin(predictions, self.crystal_classes)
        if not is_crystal.any():
            return cluster_ids
        sites = frame if row_of_atom is None else _compute_centroids(frame, row_of_atom, row_count)
        if (cutoff := self._cutoff) is None:
            is_atomic = row_of_atom is None or np.count_nonzero(row_of_atom >= 0) == len(sites)
            k, factor = _ATOM_CUTOFF_RULE if is_atomic else _MOLECULE_CUTOFF_RULE
            k = k if sites.periodic.any() else int(np.clip(len(sites) - 1, 1, k))
            search = NearestNeighbourSearch(sites, k, comm)
            radii = search.kth_distances[is_crystal[search.atom_indices] & ~search.is_isolated]
            cutoff = factor * float(np.median(radii)) if len(radii) else 1e-3 * search.length_scale
            del search  # free its memory before the pair search
        cluster_ids[is_crystal] = compute_cluster_ids(sites.select_atoms(is_crystal), cutoff, comm)
        return cluster_ids


def _compute_centroids(frame: Frame, row_of_atom: Integers, row_count: int) -> Frame:
    """Return the mean position of each row's atoms, unwrapped across periodic boundaries."""
    rows, positions = row_of_atom[row_of_atom >= 0], frame.positions[row_of_atom >= 0]
    origins = np.zeros((row_count, 3))
    origins[rows] = positions
    offsets = Lattice(frame).apply_minimum_image(positions - origins[rows])
    sums = np.column_stack([np.bincount(rows, component, row_count) for component in offsets.T])
    atom_counts = np.maximum(np.bincount(rows, minlength=row_count), 1)[:, None]
    return Frame(origins + sums / atom_counts, frame.cell, frame.periodic)
