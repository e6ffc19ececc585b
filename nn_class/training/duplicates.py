"""Assignment of rows to folds, such that exact and near duplicates share a fold.

Duplicates, as in consecutive frames, would otherwise make the validation error too low. The
thresholds serve the cases with repeated and near-duplicate rows in `benchmarks.accuracy`.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.training.dataset import BLOCK_SIZE, GOLDEN_RATIO, RowBlock
from nn_class.training.parametrisation import InputStatistics

_PROBE_COUNT, _PIVOT_COUNT = 64, 4096  # rows tested for duplicates; candidate group centres
_MIN_NEIGHBOURS, _MAX_NEIGHBOURS = 8, 256  # of each probe
# A gap in a probe's neighbour distances marks duplicates if it is significant (a uniform density
# exceeds this multiple of the mean with probability 3e-7) and the distances differ by this ratio.
_MIN_GAP_SIGNIFICANCE, _MIN_GAP_RATIO = 15, 1.15
_MIN_GROUPS_PER_CLASS = 10  # larger clusters are the structure of a class, not duplicates
_MIN_DUPLICATE_FRACTION = 0.1  # of the probes; rarer duplicates are ignored
_MAX_EXACT_DISTANCE, _MIN_DISTANCE_SQUARED = 1e-4, 1e-10  # in standard deviations
_BINS_PER_STD, _MIN_COLLISION_RATE = 1000, 0.1  # for recognising discrete inputs
_CHUNK_VALUE_COUNT = 100_000  # distances computed at once


class DuplicateGroups(NamedTuple):
    """Groups of near duplicates. A row belongs to the first pivot within `radius` of it.

    Attributes:
        duplication_factor: The approximate number of rows per independent row.
        scales: (inputs,), the factors from whitened inputs to the coordinates of `pivots`.
        pivots: (inputs, groups), the group centres.
        fold_keys: (groups + 1,), increasing; the last is for rows in no group.
    """

    duplication_factor: float
    scales: Floats
    radius: float
    pivots: Floats
    fold_keys: Floats

    def select_groups(self, max_key: float) -> Self:
        """Keep only the groups with fold keys below `max_key`, which speeds up the search."""
        end = int(np.searchsorted(self.fold_keys[:-1], max_key))
        fold_keys = np.append(self.fold_keys[:end], 1)
        return self._replace(pivots=self.pivots[:, :end], fold_keys=fold_keys)


def compute_fold_keys(block: RowBlock, groups: DuplicateGroups | None) -> Floats:
    """Return a roughly uniform key in [0, 1] for each row of `block`, equal within `groups`."""
    if groups is None:
        keys = (block.block_id * BLOCK_SIZE + np.arange(block.values.shape[1])) * GOLDEN_RATIO
        return keys - np.floor(keys)
    points = block.values[1 : 1 + len(groups.scales)] * groups.scales[:, None]
    return groups.fold_keys[_assign_to_pivots(points, groups.pivots, groups.radius)]


def find_duplicate_groups(
    values: Floats, statistics: InputStatistics, row_count: int
) -> DuplicateGroups | None:
    """Detect exact and near duplicates from gaps in the distances to neighbouring rows.

    Args:
        values: A sample of the rows, in the layout of `RowBlock.values`.
        statistics, row_count: The whitening of the inputs, and the size of the whole table.

    Returns:
        The groups, or None if duplicates are rare or result from discrete inputs.
    """
    scales = np.zeros(len(statistics.is_varying))
    scales[statistics.is_varying] = np.sqrt(statistics.variances)  # from whitened to standardised
    all_points = values[1 : 1 + len(scales)] * scales[:, None]
    labels, points = values[1 + len(scales) : -1], all_points.compress(values[-1] > 0, axis=1)
    order = np.random.default_rng(0).permutation(np.flatnonzero(values[-1]))
    probes, neighbour_count = order[:_PROBE_COUNT], min(_MAX_NEIGHBOURS, len(order) // 4)
    if neighbour_count < _MIN_NEIGHBOURS:
        return None
    distances = _compute_neighbour_distances(all_points[:, probes], points, neighbour_count + 1)
    # At uniform density, k log(r[k + 1] / r[k]) has the same exponential distribution for all k.
    gaps, ranks = np.diff(np.log(distances)), np.arange(1, neighbour_count + 1)
    mean_gap = np.median(gaps * ranks, axis=1, keepdims=True) / np.log(2)
    class_sizes = np.where(labels[:, probes].T, labels @ values[-1], len(order)).min(axis=1)
    is_gap = (gaps * ranks > _MIN_GAP_SIGNIFICANCE * mean_gap) & (gaps > np.log(_MIN_GAP_RATIO))
    gaps = np.where(is_gap & (_MIN_GROUPS_PER_CLASS * ranks < class_sizes[:, None]), gaps, 0)
    if (has_gap := gaps.any(axis=1)).mean() < _MIN_DUPLICATE_FRACTION:
        return None
    gap_indices = (gaps * np.sqrt(ranks)).argmax(axis=1)[has_gap]
    inner_radii, outer_radii = distances[has_gap, gap_indices], distances[has_gap, gap_indices + 1]
    if np.median(inner_radii) < _MAX_EXACT_DISTANCE and _has_random_collisions(points, statistics):
        return None
    radius = float(np.median(np.sqrt(inner_radii * outer_radii)))
    duplicate_counts = (distances < radius).sum(axis=1) * row_count / len(order)
    duplication_factor = float(1 / np.mean(1 / (1 + duplicate_counts)))

    pivots = all_points[:, order[:_PIVOT_COUNT]]
    sizes = np.bincount(_assign_to_pivots(points, pivots, radius), None, pivots.shape[1] + 1)[:-1]
    fold_keys = np.append(((np.cumsum(sizes) - sizes) / len(order))[sizes > 0], 1)
    return DuplicateGroups(duplication_factor, scales, radius, pivots[:, sizes > 0], fold_keys)


def _has_random_collisions(points: Floats, statistics: InputStatistics) -> bool:
    """Return whether the columns take so few values that independent rows are often equal."""
    columns, axes = points[statistics.is_varying], statistics.axes
    columns = np.rint(_BINS_PER_STD * (columns if axes is None else axes @ columns))
    probability = 1.0
    for column in columns:
        probability *= np.square(np.unique(column, return_counts=True)[1] / len(column)).sum()
    return bool(probability * np.unique(columns, axis=1).shape[1] > _MIN_COLLISION_RATE)


def _iter_squared_distances(x: Floats, y: Floats) -> Iterator[Floats]:
    """Yield the squared distance matrix of `x` and `y`, both (inputs, points), in row chunks."""
    x_squared, y_squared = (np.einsum("ij,ij->j", points, points) for points in (x, y))
    x = np.vstack([-2 * x, x_squared, np.ones_like(x_squared)]).T
    y = np.vstack([y, np.ones_like(y_squared), y_squared])
    chunk_size = max(8, _CHUNK_VALUE_COUNT // y.shape[1])
    return (x[start : start + chunk_size] @ y for start in range(0, len(x), chunk_size))


def _compute_neighbour_distances(queries: Floats, points: Floats, k: int) -> Floats:
    """Return the sorted distances (queries, k) from each query to the nearest other `points`."""
    chunks = []
    for squared_distances in _iter_squared_distances(queries, points):
        squared_distances.partition(k)
        chunks.append(np.sort(squared_distances[:, : k + 1])[:, 1:])
    return np.sqrt(np.maximum(np.concatenate(chunks), _MIN_DISTANCE_SQUARED))


def _assign_to_pivots(points: Floats, pivots: Floats, radius: float) -> Integers:
    """Return the index of each point's first pivot within `radius`, or the pivot count if none."""
    masks = (chunk < radius**2 for chunk in _iter_squared_distances(points, pivots))
    indices = [np.where(mask.any(axis=1), mask.argmax(axis=1), pivots.shape[1]) for mask in masks]
    return np.concatenate(indices)
