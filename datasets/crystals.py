"""Initial structures in orthorhombic cells.

Throughout, `lattice` is one of `LATTICES`, and `bond_length` is the shortest bond in Å.
"""

import numpy as np
from ase import Atoms
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

SQRT3 = 3**0.5
IDEAL_C_OVER_A = (8 / 3) ** 0.5
_FCC_SITES = [(0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0)]
_A15_CHAIN_SITES = [np.roll((x, 0, 0.5), axis) for x in (0.25, 0.75) for axis in range(3)]


def _make_layer_sites(*layers: tuple[int, float]) -> list[tuple[float, float, float]]:
    """Return fractional coordinates for triangular `layers`.

    Each layer is a stacking index (0, 1 or 2 for A, B or C) and a fractional height.
    """
    return [
        (centring, centring + stacking_index / 3, height)
        for stacking_index, height in layers
        for centring in (0, 0.5)
    ]


# Cell lengths in arbitrary units, and the fractional coordinates of the sites.
_UNIT_CELLS = {
    "BCC": ((1, 1, 1), [(0, 0, 0), (0.5, 0.5, 0.5)]),
    "FCC": ((1, 1, 1), _FCC_SITES),
    "HCP": ((1, SQRT3, IDEAL_C_OVER_A), _make_layer_sites((0, 0), (1, 0.5))),
    "A15": ((1, 1, 1), [(0, 0, 0), (0.5, 0.5, 0.5), *_A15_CHAIN_SITES]),
    "simple cubic": ((1, 1, 1), [(0, 0, 0)]),
    "diamond": ((1, 1, 1), [np.add(site, offset) for site in _FCC_SITES for offset in (0, 0.25)]),
    "hexagonal diamond": (
        (1, SQRT3, IDEAL_C_OVER_A),
        _make_layer_sites((0, 0), (0, 3 / 8), (1, 0.5), (1, 7 / 8)),
    ),
}
LATTICES = tuple(_UNIT_CELLS)


def build_crystal(
    lattice: str, bond_length: float, size: int | tuple[int, int, int] = 800
) -> Atoms:
    """Return a periodic crystal of `lattice` with the given `bond_length`.

    `size` is the number of unit cells along each axis, or the approximate atom count of a nearly
    cubic supercell.
    """
    cell_lengths, sites = _UNIT_CELLS[lattice]
    unit_cell = Atoms(scaled_positions=np.mod(sites, 1), cell=cell_lengths, pbc=True)
    points = unit_cell.repeat(2).positions
    min_distance = KDTree(points).query(points, 2)[0][:, 1].min()
    unit_cell.set_cell(unit_cell.cell * bond_length / min_distance, scale_atoms=True)
    if isinstance(size, int):
        edge_length = (size * unit_cell.get_volume() / len(unit_cell)) ** (1 / 3)
        return unit_cell.repeat(np.rint(edge_length / unit_cell.cell.lengths()).astype(int))
    return unit_cell.repeat(size)


def build_stacking(sequence: str, bond_length: float, repeats: tuple[int, int] = (7, 4)) -> Atoms:
    """Return close-packed layers along z in the order of `sequence`, such as "ABCABCBACB".

    `repeats` is the number of unit cells along x and y.
    """
    sites = [("ABC".index(letter), index / len(sequence)) for index, letter in enumerate(sequence)]
    cell_lengths = bond_length * np.array([1, SQRT3, len(sequence) * IDEAL_C_OVER_A / 2])
    unit_cell = Atoms(
        scaled_positions=np.mod(_make_layer_sites(*sites), 1), cell=cell_lengths, pbc=True
    )
    return unit_cell.repeat((*repeats, 1))


def build_diamond_stacking(
    sequence: str, bond_length: float, repeats: tuple[int, int] = (5, 3)
) -> Atoms:
    """Return the result of `build_stacking` plus a copy shifted along z by `bond_length`."""
    sublattice = build_stacking(sequence, bond_length * IDEAL_C_OVER_A, repeats)
    return sublattice + Atoms(positions=sublattice.positions + np.array([0, 0, bond_length]))


def build_compound(
    elements: str, lattice: str, bond_length: float, repeats: tuple[int, int, int]
) -> Atoms:
    """Return rock salt (`lattice` is "simple cubic") or zinc blende (`lattice` is "diamond").

    `elements` holds two symbols, such as "Na Cl". `repeats` counts unit cells along each axis.
    """
    atoms = build_crystal(lattice, bond_length, repeats)
    site_sums = np.rint(atoms.positions.sum(axis=1) / bond_length).astype(int)
    species_indices = site_sums if lattice == "simple cubic" else np.arange(len(atoms))
    atoms.symbols = np.array(elements.split())[species_indices % 2]
    return atoms


def draw_stacking_sequence(layer_count: int, hcp_fraction: float, rng: np.random.Generator) -> str:
    """Return a periodic sequence of `layer_count` layers, about `hcp_fraction` of them HCP."""
    while True:
        signs = np.where(rng.random(layer_count) < hcp_fraction, -1, 1)
        stacking_indices = np.cumsum(np.cumprod(signs)) % 3
        if stacking_indices[0] != stacking_indices[-1] and abs(signs.sum()) < layer_count:
            return "".join("ABC"[index] for index in stacking_indices)


def deform_cell(atoms: Atoms, deformation: np.ndarray) -> Atoms:
    """Return a copy of `atoms` with all vectors multiplied by `deformation`, of shape (3, 3)."""
    result = atoms.copy()
    result.set_cell(atoms.cell @ deformation, scale_atoms=True)
    return result


def build_slab(atoms: Atoms, axis: int = 2) -> Atoms:
    """Return a copy of `atoms` with two free surfaces normal to `axis`."""
    result = atoms.copy()
    result.center(vacuum=10, axis=axis)
    return result


def build_particle(lattice: str, bond_length: float, atom_count: int) -> Atoms:
    """Return a spherical particle of `atom_count` atoms in vacuum."""
    supercell = build_crystal(lattice, bond_length, 4 * atom_count)
    distances = np.linalg.norm(supercell.positions - supercell.cell.lengths() / 2 - 0.1, axis=1)
    particle = supercell[np.argsort(distances)[:atom_count]]
    particle.center(vacuum=10)
    return particle


def add_point_defects(atoms: Atoms, bond_length: float, rng: np.random.Generator) -> Atoms:
    """Return a copy of `atoms` with six vacancies and two split interstitials."""
    result = atoms[rng.permutation(len(atoms))[6:]]
    dumbbell_offset = 0.35 * bond_length * np.array([1, 1, 0]) / 2**0.5
    result += Atoms(positions=result.positions[:2] + dumbbell_offset)
    result.positions[:2] -= dumbbell_offset
    return result


def build_bicrystal(
    lattice: str, bond_length: float, atom_count: int, rng: np.random.Generator
) -> Atoms:
    """Return two randomly oriented grains with about `atom_count` atoms in a periodic cube."""
    supercell = build_crystal(lattice, bond_length, 8 * atom_count)
    edge_length = (atom_count * supercell.get_volume() / len(supercell)) ** (1 / 3)
    centres = edge_length * np.array([[0.25] * 3, [0.75] * 3])
    grains = []
    for index, centre in enumerate(centres):
        points = Rotation.random(None, rng).apply(
            supercell.positions - supercell.cell.lengths() / 2
        )
        points = (points[(np.abs(points) < edge_length / 2).all(axis=1)] + centre) % edge_length
        grains.append(points[KDTree(centres, boxsize=edge_length).query(points)[1] == index])
    points = np.concatenate(grains)
    overlapping_pairs = KDTree(points, boxsize=edge_length).query_pairs(
        0.7 * bond_length, output_type="ndarray"
    )
    return Atoms(
        positions=np.delete(points, overlapping_pairs[:, 1], axis=0),
        cell=[edge_length] * 3,
        pbc=True,
    )


def build_seeded_liquid(
    lattice: str, bond_length: float, seed_sizes: tuple[int, ...], volume_ratio: float
) -> tuple[Atoms, int]:
    """Return spherical crystal seeds in a cube of atoms to be melted, and the seed atom count.

    `seed_sizes` holds the atom counts of up to four seeds, whose atoms come first. `volume_ratio`
    is the atomic volume of the liquid divided by that of the crystal.
    """
    liquid = build_crystal(lattice, bond_length * volume_ratio ** (1 / 3), 1400)
    cell_lengths, seeds = liquid.cell.lengths(), []
    for seed_size, site in zip(seed_sizes, _FCC_SITES, strict=False):
        seed = build_particle(lattice, bond_length, seed_size).positions
        seeds.append((seed - seed.mean(axis=0) + cell_lengths * np.add(site, 0.25)) % cell_lengths)
    seed_positions = np.concatenate(seeds)
    seed_distances = KDTree(seed_positions, boxsize=cell_lengths).query(liquid.positions)[0]
    liquid_indices = np.argsort(seed_distances)[round(len(seed_positions) / volume_ratio) :]
    liquid_indices = liquid_indices[seed_distances[liquid_indices] > 0.6 * bond_length]
    return Atoms(positions=seed_positions, cell=cell_lengths, pbc=True) + liquid[
        liquid_indices
    ], len(seed_positions)


def build_screw_dislocation(
    bond_length: float, radius: float, core_offset: tuple[float, float] = (0, 0)
) -> Atoms:
    """Return a BCC cylinder along [111] in vacuum, with a screw dislocation on its axis.

    The cylinder has `radius` in Å and is centred in the cell. `core_offset` displaces the
    dislocation from the easy-core site, in bond lengths.
    """
    lattice_indices = np.mgrid[-20:21, -20:21].reshape(2, -1).T
    xy = (lattice_indices - 1 / 3) @ [[1, 0], [0.5, SQRT3 / 2]] * 8**0.5 / 3 - core_offset
    heights = (lattice_indices[:, 0] - lattice_indices[:, 1]) % 3 / 3 + np.arctan2(*xy.T[::-1]) / (
        2 * np.pi
    )
    sites = np.column_stack([xy, heights % 1])[np.hypot(*xy.T) * bond_length < radius]
    width = 2 * radius + 20
    cylinder = Atoms(positions=sites * bond_length, cell=[width, width, bond_length], pbc=True)
    cylinder.translate([width / 2, width / 2, 0])
    return cylinder.repeat((1, 1, 5))


def build_bcc_a15_interface(rng: np.random.Generator) -> Atoms:
    """Return molybdenum slabs (768 BCC and 800 A15 atoms) joined on (001) at a random offset."""
    width = 25.3
    bcc, a15 = (
        build_crystal("BCC", 3.15 * SQRT3 / 2, (8, 8, 6)),
        build_crystal("A15", 5.077 / 2, (5, 5, 4)),
    )
    for slab in (bcc, a15):
        slab.set_cell([width, width, slab.cell[2, 2]], scale_atoms=True)
    gap = rng.uniform(0.3, 0.7)  # Å at each interface, to prevent overlapping atoms
    a15.positions += [*rng.uniform(0, width, 2), bcc.cell[2, 2] + gap]
    interface = bcc + a15
    interface.cell[2, 2] += a15.cell[2, 2] + 2 * gap
    interface.wrap()
    return interface
