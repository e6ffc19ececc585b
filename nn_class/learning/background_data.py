"""The packaged frames of the class `other`, which ``python -m datasets.background_data`` generates."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nn_class.arrays import Floats
from nn_class.geometry.displacement import compute_bond_length
from nn_class.geometry.frame import Frame
from nn_class.learning.augmentation import UNASSIGNED, LabelledFrame

BACKGROUND_PATH = Path(__file__).with_name("background_data.npz")
_GRID_SIZE = 1 << 10  # fractional coordinates are stored as integer multiples of 1 / _GRID_SIZE


class BackgroundStructure(NamedTuple):
    """The structure of one background group. Only standard crystals have a `fingerprint`."""

    name: str
    is_crystal: bool
    fingerprint: Floats | None = None


def save_background_data(
    path: Path, structures: Sequence[BackgroundStructure], samples: Sequence[LabelledFrame]
) -> None:
    """Write periodic `samples`, whose groups are indices into `structures`, to `path`."""
    frames = [sample.frame for sample in samples]
    fractions = np.concatenate([frame.positions @ np.linalg.inv(frame.cell) for frame in frames])
    species = [np.zeros(len(frame)) if frame.species is None else frame.species for frame in frames]
    species_indices = [np.unique(names, return_inverse=True)[1] for names in species]
    groups = [np.broadcast_to(sample.groups, len(sample.frame)) for sample in samples]
    names, is_crystal, fingerprints = zip(*structures, strict=True)
    indices = [index for index, fingerprint in enumerate(fingerprints) if fingerprint is not None]
    np.savez_compressed(
        path,
        names=names,
        is_crystal=is_crystal,
        known=indices,
        lattices=np.array([fingerprints[index] for index in indices], "f4"),
        cells=np.array([frame.cell / compute_bond_length(frame) for frame in frames], "f4"),
        sizes=list(map(len, frames)),
        is_held_out=[sample.is_held_out for sample in samples],
        steps=(np.rint(fractions.T * _GRID_SIZE) % _GRID_SIZE).astype(np.uint16),
        species=np.concatenate(species_indices).astype("u1"),
        groups=np.concatenate(groups).astype(np.int16),
    )


def load_background_structures() -> list[BackgroundStructure]:
    """Return the structure of each background group."""
    with np.load(BACKGROUND_PATH) as data:
        fingerprints = dict(zip(data["known"].tolist(), data["lattices"], strict=True))
        pairs = zip(data["names"].tolist(), data["is_crystal"].tolist(), strict=True)
    return [BackgroundStructure(*pair, fingerprints.get(index)) for index, pair in enumerate(pairs)]


def load_background_samples(bond_length: float, first_group: int) -> Iterator[LabelledFrame]:
    """Yield the frames scaled to `bond_length`, with groups numbered from `first_group`."""
    with np.load(BACKGROUND_PATH) as file:
        data = dict(file)
    all_groups = data["groups"].astype(int)
    all_groups[all_groups != UNASSIGNED] += first_group
    arrays = data["steps"].T / _GRID_SIZE, data["species"].astype(str), all_groups
    frame_arrays = (np.split(array, data["sizes"].cumsum()[:-1]) for array in arrays)
    cells = bond_length * data["cells"].astype(float)
    for cell, is_held_out, fractions, species, groups in zip(
        cells, data["is_held_out"].tolist(), *frame_arrays, strict=True
    ):
        frame = Frame(fractions @ cell, cell, np.ones(3, bool), species=species)
        yield LabelledFrame(frame, groups, is_held_out)
