"""The spatial index behind every neighbour list.

Space is divided into square columns as wide as the search radius, and points are sorted by column
and height. A point's index in this order is its slot. The candidate neighbours of an atom are then
nine contiguous slot ranges, which NumPy compares for many atoms at once. Empty space has no cost.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nn_class.arrays import Floats, Integers, raise_mmap_threshold
from nn_class.errors import UserError
from nn_class.geometry.cell import add_periodic_images, reduce_lattice_basis
from nn_class.geometry.frame import Frame

ATOMS_PER_CHUNK = 4032
LARGE_FRAME_ATOM_COUNT = 50_000
COINCIDENCE_TOLERANCE = 3e-4  # relative to the neighbour distance
_KEY_BITS = _COLUMN_BITS, _, _HEIGHT_BITS = 19, 19, 24  # x bin, y bin and height bin
_HEIGHT_BINS_PER_RADIUS = 32
_CANDIDATES_PER_BLOCK = 80_000  # a block's distances fit in the CPU cache
_DENSE_POINT_COUNT = 48
_MIN_CENTRES_FOR_BOUNDED_SEARCH = 128


class CandidateBlock(NamedTuple):
    """Central atoms and their candidate neighbours, as one window of slots per grid column."""

    centre_slots: Integers  # (centres,)
    squared_distances: Floats  # (centres, columns * window width), padded with infinity
    start_slots: Integers  # (centres, columns)

    def get_slots(self, rows: Integers, candidates: Integers) -> Integers:
        """Return the slots of the entries [`rows`, `candidates`] of `squared_distances`."""
        column_count = self.start_slots.shape[1]
        width = self.squared_distances.shape[1] // column_count
        offsets = self.start_slots - width * np.arange(column_count)
        slots: Integers = offsets.take(rows * column_count + candidates // width) + candidates
        return slots


class ColumnGrid:
    """Atoms and periodic images sorted into slots, for searches up to ``ring_count * radius``.

    Attributes:
        points, atom_indices: The coordinates (3, slots) and the atom index (slots,) of each slot.
        primary_slots: (atoms,), the slots that are not periodic images.
    """

    def __init__(self, frame: Frame, radius: float, ring_count: int = 1) -> None:
        raise_mmap_threshold()
        self.radius, self.ring_count = radius, ring_count
        points, atom_indices = add_periodic_images(frame, ring_count * radius)
        axes = _select_axes(frame, points) if len(frame) >= LARGE_FRAME_ATOM_COUNT else np.eye(3)
        bins_per_radius = np.array([1, 1, _HEIGHT_BINS_PER_RADIUS])
        scales = bins_per_radius / (radius * (1 + 1e-9))
        margins = ((ring_count + 1) * bins_per_radius).tolist()
        bins = map(_compute_bins, map(points.dot, axes), scales, _KEY_BITS, margins, strict=True)
        self._keys, order = _sort_by_key(*bins)
        self.primary_slots = np.flatnonzero(order < len(frame))
        self.atom_indices = atom_indices.take(order)
        # Padded for windows that start in the last column. Unwritten zeros use no physical memory.
        self.points = np.zeros((3, 2 * len(order)))
        for start in range(0, len(order), ATOMS_PER_CHUNK):
            chunk = points.take(order[start : start + ATOMS_PER_CHUNK], axis=0)
            self.points[:, start : start + len(chunk)] = chunk.T

    def iter_candidate_blocks(self, centres: Integers, ring_count: int) -> Iterator[CandidateBlock]:
        """Yield a superset of the points within `ring_count` radii of the sorted `centres`."""
        start_slots, lengths = self._find_slot_ranges(centres, ring_count)
        column_count, widths = start_slots.shape[1], lengths.max(axis=1)
        middle_column, max_width = column_count // 2, int(widths.max())
        windows = sliding_window_view(self.points, max_width, axis=1)
        # Sorting the centres by window width minimises the padding in each block.
        order = np.argsort(widths.astype(np.min_scalar_type(max_width)), kind="stable")
        for block in _iter_block_slices(column_count * widths[order]):
            rows = order[block]
            slots, starts, width = centres[rows], start_slots[rows], int(widths[rows[-1]])
            squares = None
            for coordinates, window in zip(self.points, windows, strict=True):
                deltas = window[starts, :width].reshape(len(slots), -1)
                deltas -= coordinates[slots][:, None]
                deltas *= deltas
                squares = deltas if squares is None else np.add(squares, deltas, squares)
            assert squares is not None
            self_indices = middle_column * width + slots - starts[:, middle_column]
            squares[np.arange(len(slots)), self_indices] = np.inf
            # Slots after a range are beyond the radius, but must be masked if windows overlap.
            if (np.diff(starts, append=len(self._keys)) < width).any():
                padding = sliding_window_view(np.repeat([0, np.inf], width), width)
                squares += padding[width - lengths[rows]].reshape(squares.shape)
            yield CandidateBlock(slots, squares, starts)

    def has_dense_region(self) -> bool:
        """Return whether any cube of edge `radius` has more than `_DENSE_POINT_COUNT` points."""
        key_spans = self._keys[_DENSE_POINT_COUNT:] - self._keys[:-_DENSE_POINT_COUNT]
        return bool((key_spans <= _HEIGHT_BINS_PER_RADIUS).any())

    def _find_slot_ranges(self, centres: Integers, ring_count: int) -> tuple[Integers, Integers]:
        """Return the starts and lengths, (centres, columns), of the candidate slot ranges."""
        keys, offsets = self._keys, np.arange(-ring_count, ring_count + 1)
        key_offsets = ((offsets[:, None] << _COLUMN_BITS) + offsets).reshape(-1, 1) << _HEIGHT_BITS
        start_keys = keys[centres] + (key_offsets - ring_count * _HEIGHT_BINS_PER_RADIUS)
        stop_keys = start_keys + (2 * ring_count * _HEIGHT_BINS_PER_RADIUS + 1)
        if len(centres) < _MIN_CENTRES_FOR_BOUNDED_SEARCH:
            starts, stops = keys.searchsorted(start_keys), keys.searchsorted(stop_keys)
        else:
            starts, stops = np.empty_like(start_keys), np.empty_like(start_keys)
            bounds = keys.searchsorted([start_keys[:, 0], stop_keys[:, -1]])
            for column, (start, stop) in enumerate(bounds.T):
                starts[column] = keys[start:stop].searchsorted(start_keys[column]) + start
                stops[column] = keys[start:stop].searchsorted(stop_keys[column]) + start
        return starts.T, (stops - starts).T


def compute_pair_vectors(points: Floats, centres: Integers, slots: Integers) -> Floats:
    """Return the vectors between pairs of points, with shape (3, *slots.shape).

    Args:
        points: The coordinates of the atoms and their periodic images.
        centres, slots: Indices into `points` of the start and of the end of each vector.
    """
    vectors: Floats = points.take(slots, axis=1)
    vectors -= points.take(centres, axis=1)
    return vectors


def make_coincidence_error(frame: Frame, *atom_indices: int) -> UserError:
    """Return the error for two atoms of `frame`, `atom_indices`, that have the same position."""
    first_id, second_id = sorted(map(frame.get_atom_id, atom_indices))
    hint = "Remove one. An atom on a periodic boundary must not be repeated on the opposite one."
    return UserError(f"atoms {first_id} and {second_id} are at the same position", hint)


def _sort_by_key(x: Integers, y: Integers, z: Integers) -> tuple[Integers, Integers]:
    """Pack the bin indices into keys, in `x`. Return the sorted keys and the permutation."""
    y_bits, z_bits, index_bits = (int(value).bit_length() for value in (y.max(), z.max(), len(x)))
    if int(x.max()).bit_length() + y_bits + z_bits + index_bits < 64:
        # Sorting with the index in the low bits is several times faster than lexsort.
        order = x << y_bits
        for bins, bit_count in ((y, z_bits), (z, index_bits)):
            order |= bins
            order <<= bit_count
        order |= np.arange(len(x))
        order.sort()
        order &= (1 << index_bits) - 1
    else:
        order = np.lexsort((z, y, x))
    for bins, bit_count in ((y, _COLUMN_BITS), (z, _HEIGHT_BITS)):
        x <<= bit_count
        x |= bins
    return x.take(order), order


def _compute_bins(coordinates: Floats, scale: float, bit_count: int, margin: int) -> Integers:
    """Return bin indices that fit in `bit_count` bits, with `margin` empty bins at both ends."""
    coordinates -= coordinates.min() - margin / scale
    coordinates *= scale
    max_bin = (1 << bit_count) - margin - 1
    if coordinates.max() > max_bin:  # compress runs of empty bins
        occupied_bins, inverse = np.unique(np.floor(coordinates), return_inverse=True)
        bins = np.cumsum(np.minimum(np.diff(occupied_bins, prepend=-np.inf), margin))
        coordinates = (bins // np.ceil(bins[-1] / (max_bin - margin)) + margin)[inverse]
    return coordinates.astype(np.int64)


def _select_axes(frame: Frame, points: Floats) -> Floats:
    """Return orthonormal grid axes (rows) that give neighbouring atoms nearby slots.

    The first spans the largest extent, and only one lattice vector has a component along it.
    """
    vectors = reduce_lattice_basis(frame.cell[frame.periodic])
    basis = np.vstack([vectors, np.linalg.svd(np.vstack([vectors, [0, 0, 0]]))[2][len(vectors) :]])
    normals = np.linalg.inv(basis).T
    heights = np.sort(normals @ points[: len(frame) : 1 + len(frame) // 1009].T)
    order = np.argsort((heights[:, -100] - heights[:, 100]) / np.linalg.norm(normals, axis=1))
    return np.linalg.qr(basis[order].T)[0].T[::-1]


def _iter_block_slices(widths: Integers) -> Iterator[slice]:
    """Split rows of ascending `widths` into blocks of at most `_CANDIDATES_PER_BLOCK` entries."""
    start = 0
    while start < len(widths):
        padded_sizes = widths[start:] * np.arange(1, len(widths) - start + 1)
        stop = start + max(1, int(padded_sizes.searchsorted(_CANDIDATES_PER_BLOCK)))
        yield slice(start, stop)
        start = stop
