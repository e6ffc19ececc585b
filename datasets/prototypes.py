"""Unit cells of well-known crystals, in Å, from their space groups and Wyckoff positions."""

from ase import Atoms
from ase.spacegroup import crystal

_ORIGIN, _BODY_CENTRE, _TETRAHEDRAL_SITE = (0, 0, 0), (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)
_HEXAGONAL_XY = (1 / 3, 2 / 3)

# Space group, lattice constants ((a,), (a, c) or (a, b, c)), and (element, position) of each site.
_UNIT_CELLS = {
    "BCC": (229, (3.16,), [("W", _ORIGIN)]),
    "FCC": (225, (3.61,), [("Cu", _ORIGIN)]),
    "HCP": (194, (3.21, 5.21), [("Mg", (*_HEXAGONAL_XY, 0.25))]),
    "A15": (223, (5.05,), [("W", _ORIGIN), ("W", (0.25, 0, 0.5))]),
    "simple cubic": (221, (3.35,), [("Po", _ORIGIN)]),
    "diamond": (227, (5.43,), [("Si", _ORIGIN)]),
    "hexagonal diamond": (194, (3.84, 6.27), [("Si", (*_HEXAGONAL_XY, 1 / 16))]),
    "simple hexagonal": (191, (2.55, 2.39), [("Si", _ORIGIN)]),
    "graphite": (194, (2.46, 6.71), [("C", (0, 0, 0.25)), ("C", (*_HEXAGONAL_XY, 0.25))]),
    "white tin": (141, (5.83, 3.18), [("Sn", _ORIGIN)]),
    "omega": (191, (5.04, 3.14), [("Zr", _ORIGIN), ("Zr", (*_HEXAGONAL_XY, 0.5))]),
    "alpha uranium": (63, (2.854, 5.87, 4.955), [("U", (0, 0.1025, 0.25))]),
    "gallium": (64, (4.52, 7.66, 4.53), [("Ga", (0, 0.155, 0.081))]),
    "selenium": (152, (4.37, 4.96), [("Se", (0.225, 0, 1 / 3))]),
    "BC8": (206, (6.64,), [("Si", (0.1, 0.1, 0.1))]),
    "clathrate": (
        223,
        (10.2,),
        [("Si", site) for site in ((0.25, 0, 0.5), (0.184,) * 3, (0, 0.308, 0.117))],
    ),
    "alpha manganese": (
        217,
        (8.91,),
        [
            ("Mn", site)
            for site in (_ORIGIN, (0.318,) * 3, (0.357, 0.357, 0.035), (0.09, 0.09, 0.282))
        ],
    ),
    "beta manganese": (213, (6.32,), [("Mn", (0.064,) * 3), ("Mn", (0.125, 0.202, 0.452))]),
    "sigma": (
        136,
        (8.8, 4.54),
        [
            ("Fe", site)
            for site in (_ORIGIN, (0.399, 0.399, 0), (0.463, 0.131, 0), (0.739, 0.066, 0))
        ]
        + [("Fe", (0.183, 0.183, 0.252))],
    ),
    "B2": (221, (2.88,), [("Ni", _ORIGIN), ("Al", _BODY_CENTRE)]),
    "L10": (123, (2.7, 3.7), [("Fe", _ORIGIN), ("Pt", _BODY_CENTRE)]),
    "L12": (221, (3.57,), [("Al", _ORIGIN), ("Ni", (0, 0.5, 0.5))]),
    "L11": (166, (2.7, 13), [("Cu", _ORIGIN), ("Pt", (0, 0, 0.5))]),
    "D03": (225, (5.79,), [("Al", _ORIGIN), ("Fe", _BODY_CENTRE), ("Fe", _TETRAHEDRAL_SITE)]),
    "D019": (194, (5.78, 4.65), [("Al", (*_HEXAGONAL_XY, 0.25)), ("Ti", (5 / 6, 2 / 3, 0.25))]),
    "D022": (139, (3.62, 7.41), [("Nb", _ORIGIN), ("Ni", (0, 0, 0.5)), ("Ni", (0, 0.5, 0.25))]),
    "B32": (227, (7.47,), [("Na", _ORIGIN), ("Tl", _BODY_CENTRE)]),
    "Heusler": (225, (5.95,), [("Al", _ORIGIN), ("Mn", _BODY_CENTRE), ("Cu", _TETRAHEDRAL_SITE)]),
    "rock salt": (225, (5.64,), [("Na", _ORIGIN), ("Cl", _BODY_CENTRE)]),
    "zinc blende": (216, (5.41,), [("Zn", _ORIGIN), ("S", _TETRAHEDRAL_SITE)]),
    "wurtzite": (186, (3.19, 5.19), [("Ga", (*_HEXAGONAL_XY, 0)), ("N", (*_HEXAGONAL_XY, 0.377))]),
    "nickel arsenide": (194, (3.62, 5.03), [("Ni", _ORIGIN), ("As", (*_HEXAGONAL_XY, 0.25))]),
    "fluorite": (225, (5.46,), [("Ca", _ORIGIN), ("F", _TETRAHEDRAL_SITE)]),
    "rutile": (136, (4.59, 2.96), [("Ti", _ORIGIN), ("O", (0.305, 0.305, 0))]),
    "perovskite": (221, (3.9,), [("Sr", _ORIGIN), ("Ti", _BODY_CENTRE), ("O", (0, 0.5, 0.5))]),
    "C14 Laves": (
        194,
        (5.22, 8.57),
        [("Mg", (*_HEXAGONAL_XY, 0.063)), ("Zn", _ORIGIN), ("Zn", (0.83, 0.66, 0.25))],
    ),
    "C15 Laves": (227, (7.03,), [("Mg", _ORIGIN), ("Cu", (0.625, 0.625, 0.625))]),
}
PROTOTYPES = tuple(_UNIT_CELLS)

# Cells that are excluded from the built-in network's training data, and used to evaluate it.
_HELD_OUT_CELLS = {
    "B19' NiTi": (
        11,
        (2.898, 4.108, 4.646),
        [("Ni", (0.037, 0.25, 0.675)), ("Ti", (0.418, 0.25, 0.216))],
    ),
    "cementite": (
        62,
        (5.09, 6.74, 4.53),
        [("Fe", (0.036, 0.25, 0.852)), ("Fe", (0.186, 0.063, 0.328)), ("C", (0.89, 0.25, 0.45))],
    ),
    "pyrite": (205, (5.42,), [("Fe", _ORIGIN), ("S", (0.385,) * 3)]),
    "Al2Cu": (140, (6.07, 4.87), [("Cu", (0, 0, 0.25)), ("Al", (0.158, 0.658, 0))]),
    "MoS2": (194, (3.16, 12.29), [("Mo", (*_HEXAGONAL_XY, 0.25)), ("S", (*_HEXAGONAL_XY, 0.621))]),
    "corundum": (167, (4.76, 12.99), [("Al", (0, 0, 0.352)), ("O", (0.306, 0, 0.25))]),
    "quartz": (152, (4.916, 5.405), [("Si", (0.47, 0, 1 / 3)), ("O", (0.414, 0.267, 0.214))]),
    "anatase": (141, (3.785, 9.51), [("Ti", _ORIGIN), ("O", (0, 0, 0.208))]),
    "cuprite": (224, (4.27,), [("O", _ORIGIN), ("Cu", _TETRAHEDRAL_SITE)]),
    "black phosphorus": (64, (3.31, 10.48, 4.38), [("P", (0, 0.102, 0.081))]),
    "FeSi": (198, (4.49,), [("Fe", (0.137,) * 3), ("Si", (0.842,) * 3)]),
    "CaCu5": (
        191,
        (5.09, 4.07),
        [("Ca", _ORIGIN), ("Cu", (*_HEXAGONAL_XY, 0)), ("Cu", (0.5, 0, 0.5))],
    ),
    "AlB2": (191, (3.0, 3.26), [("Al", _ORIGIN), ("B", (*_HEXAGONAL_XY, 0.5))]),
    "WC": (187, (2.91, 2.84), [("W", _ORIGIN), ("C", (*_HEXAGONAL_XY, 0.5))]),
    "CrB": (63, (2.97, 7.86, 2.93), [("Cr", (0, 0.146, 0.25)), ("B", (0, 0.44, 0.25))]),
    "MnP": (62, (5.26, 3.17, 5.92), [("Mn", (0.005, 0.25, 0.197)), ("P", (0.188, 0.25, 0.569))]),
    "mu": (
        166,
        (4.76, 25.85),
        [("Fe", _ORIGIN), ("Fe", (5 / 6, 1 / 6, 0.257))]
        + [("W", (0, 0, z)) for z in (0.167, 0.346, 0.448)],
    ),
}
# Prototypes that match no crystal class of the built-in network, even if elements are ignored.
OTHER_PROTOTYPES = (
    *PROTOTYPES[PROTOTYPES.index("simple hexagonal") : PROTOTYPES.index("B2")],
    *PROTOTYPES[PROTOTYPES.index("nickel arsenide") :],
    *_HELD_OUT_CELLS,
)


def build_prototype(name: str) -> Atoms:
    """Return the conventional unit cell of the prototype `name`."""
    space_group, constants, sites = (_UNIT_CELLS | _HELD_OUT_CELLS)[name]
    lengths = {1: constants * 3, 2: (constants[0], *constants), 3: constants}[len(constants)]
    elements, basis = zip(*sites, strict=True)
    angles = (90, 97.8 if name == "B19' NiTi" else 90, 120 if 143 <= space_group <= 194 else 90)
    return crystal(elements, basis, spacegroup=space_group, cellpar=[*lengths, *angles])
