"""Clusters of atoms: the connected components of the neighbour graph."""

from collections.abc import Iterable, Iterator

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from nn_class.arrays import Integers
from nn_class.geometry.frame import Frame
from nn_class.geometry.pairs import iter_pair_chunks
from nn_class.parallel import SERIAL, Communicator

_MIN_EDGES_PER_BATCH = 100_000

type EdgeList = tuple[Integers, Integers]


def compute_cluster_ids(frame: Frame, cutoff: float, comm: Communicator = SERIAL) -> Integers:
    """Label the connected components of a frame, across periodic boundaries.

    Args:
        frame, cutoff: The atoms, and the maximum bond length in the frame's unit.
        comm: The workers, all of which must call this function.

    Returns:
        Ids (atom_count,) from 1, ordered by decreasing size and then by lowest atom index.
    """
    with comm.synchronize_errors():
        labels = _label_components(len(frame), _iter_edge_batches(frame, cutoff, comm))
    if comm.size > 1:
        roots = (_find_roots(rank_labels)[rank_labels] for rank_labels in comm.allgather(labels))
        labels = _label_components(len(frame), ((np.arange(len(frame)), j) for j in roots))
    return np.lexsort((_find_roots(labels), -np.bincount(labels))).argsort()[labels] + 1


def _iter_edge_batches(frame: Frame, cutoff: float, comm: Communicator) -> Iterator[EdgeList]:
    """Yield this worker's pairs, in batches whose size is proportional to the atom count."""
    batch = []
    for _, blocks in iter_pair_chunks(frame, cutoff, comm):
        for i, j, *_ in blocks:
            is_ascending = i < j
            edges = i[is_ascending], j[is_ascending]
            batch.append(np.array(edges, np.int32))
        if sum(array.shape[1] for array in batch) > max(len(frame), _MIN_EDGES_PER_BATCH):
            yield tuple(np.hstack(batch))
            batch = []
    if batch:
        yield tuple(np.hstack(batch))


def _label_components(node_count: int, batches: Iterable[EdgeList]) -> Integers:
    """Return each node's component label, from 0. The graph is contracted after each batch."""
    labels: Integers = np.arange(node_count, dtype=np.int32)
    for i, j in batches:
        graph = coo_array((np.ones(len(i)), (labels[i], labels[j])), (node_count, node_count))
        node_count, merged_labels = connected_components(graph, directed=False)
        labels = merged_labels[labels]
    return labels


def _find_roots(labels: Integers) -> Integers:
    """Return the lowest atom index in each component."""
    roots = np.full(labels.max(initial=-1) + 1, len(labels))
    np.minimum.at(roots, labels, np.arange(len(labels)))
    return roots
