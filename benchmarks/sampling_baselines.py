"""Baselines for a collective variable and its gradient: JIT-compiled JAX, and PLUMED's Q6."""

import ctypes
import math
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import plumed
from ase import Atoms
from numpy.polynomial import legendre

from nn_class.atoms import pairs_within
from nn_class.descriptors.prl import smooth_q_cutoff
from nn_class.geometry.frame import as_frame
from nn_class.sampling import PhaseFraction


def make_jax_evaluator(
    atoms: Atoms, variable: PhaseFraction, use_bond_angles: bool
) -> Callable[[], tuple]:
    """Return a function that computes `variable` and its gradient for `atoms` in float32.

    The neighbour lists have no skin, and their construction is not timed. Q_l is computed from bond
    angles if `use_bond_angles`, and otherwise from spherical harmonics.
    """
    model = variable.softened_model.model
    network, prl = model.network, smooth_q_cutoff(model.descriptors)

    def compute_switch(distances, start, end):
        return (1 + jnp.cos(jnp.pi * jnp.clip((distances - start) / (end - start), 0, 1))) / 2

    def compute_bonds(positions, j, shifts):
        vectors = positions[:, j] - positions[:, :, None] + shifts
        return vectors, jnp.sqrt((vectors**2).sum(axis=0))

    def compute_squared_order(degree, directions, weights):
        x, y, z = directions
        series = np.eye(degree + 1)[degree]
        if use_bond_angles:
            cosines = sum(axis[:, :, None] * axis[:, None] for axis in (x, y, z))
            terms = (
                _evaluate_legendre_series(series, cosines) * weights[:, :, None] * weights[:, None]
            )
            return terms.sum(axis=(1, 2))
        total, cosine, sine = 0, weights, 0 * weights
        for m in range(degree + 1):
            polar_term = _evaluate_legendre_series(legendre.legder(series, m), z)
            scale = (2 if m else 1) * math.factorial(degree - m) / math.factorial(degree + m)
            total += scale * (
                (polar_term * cosine).sum(axis=1) ** 2 + (polar_term * sine).sum(axis=1) ** 2
            )
            cosine, sine = cosine * x - sine * y, cosine * y + sine * x
        return total

    def compute_variable(positions, steinhardt_neighbours, radial_neighbours):
        vectors, lengths = compute_bonds(positions, *steinhardt_neighbours)
        weights = compute_switch(lengths, prl.q_fade_start, prl.q_cutoff)
        weights /= jnp.maximum(weights.sum(axis=1, keepdims=True), 1)
        columns = [
            jnp.sqrt(compute_squared_order(degree, vectors / lengths, weights) + 1e-12)
            for degree in prl.degrees
        ]
        _, r = compute_bonds(positions, *radial_neighbours)
        switch_values = compute_switch(r, prl.fade_start, prl.cutoff)
        columns += [
            (jnp.exp(-prl.eta * (r - centre) ** 2) * switch_values).sum(axis=1)
            for centre in prl.centres
        ]
        columns += [(jnp.cos(kappa * r) * switch_values).sum(axis=1) for kappa in prl.kappas]
        input_count = len(columns)
        activations = (
            jnp.stack(columns, axis=1) - network.translation[:input_count]
        ) * network.stretch[:input_count]
        for layer in network.layers[:-1]:
            activations = jax.nn.sigmoid(activations @ layer[1:] + layer[0])
        outputs = activations @ network.layers[-1][1:] + network.layers[-1][0]
        logits = outputs / network.stretch[input_count:] + network.translation[input_count:]
        return jax.nn.softmax(logits / variable.softened_model.softening)[
            :, variable.output_indices[0]
        ].mean()

    neighbour_lists = (
        _build_padded_neighbour_list(atoms, prl.q_cutoff),
        _build_padded_neighbour_list(atoms, prl.cutoff),
    )
    compiled_gradient, positions = (
        jax.jit(jax.value_and_grad(compute_variable)),
        jnp.asarray(atoms.positions.T),
    )
    return lambda: jax.block_until_ready(compiled_gradient(positions, *neighbour_lists))


def _evaluate_legendre_series(series, x):
    total = 0 * x
    for coefficient in legendre.leg2poly(series)[::-1]:
        total = total * x + float(coefficient)
    return total


def _build_padded_neighbour_list(atoms: Atoms, cutoff: float) -> tuple:
    i, j, vectors, _ = pairs_within(as_frame(atoms, True), cutoff)
    slots = np.arange(len(i)) - i.searchsorted(i)
    neighbour_indices = np.arange(len(atoms))[:, None].repeat(slots.max() + 1, axis=1)
    shifts = np.full((3, *neighbour_indices.shape), cutoff)
    neighbour_indices[i, slots] = j
    shifts[:, i, slots] = (vectors - atoms.positions[j] + atoms.positions[i]).T
    return jnp.asarray(neighbour_indices), jnp.asarray(shifts)


def make_plumed_evaluator(atoms: Atoms, library_path: str | None) -> Callable[[], None]:
    """Return a function that evaluates a restraint on the mean Q6 of `atoms`.

    `library_path` is a shared library that provides Q6, if the kernel was built without it.
    """
    for path in filter(None, [os.environ["PLUMED_KERNEL"], library_path]):
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)  # a library registers its actions with the kernel
    engine, atom_count = plumed.Plumed(), len(atoms)
    for command in [
        ("setNatoms", atom_count),
        ("setTimestep", 1.0),
        ("setLogFile", os.devnull),
        ["init"],
    ]:
        engine.cmd(*command)
    for line in [
        f"q6: Q6 SPECIES=1-{atom_count} SWITCH={{CUBIC D_0=3.9 D_MAX=4.1}} MEAN",
        "RESTRAINT ARG=q6.mean AT=1 KAPPA=1",
    ]:
        engine.cmd("readInputLine", line)
    arrays = {"Box": atoms.cell.array, "Masses": np.ones(atom_count), "Positions": atoms.positions}
    arrays |= {"Forces": np.zeros((atom_count, 3)), "Virial": np.zeros((3, 3))}

    def run_step() -> None:
        engine.cmd("setStep", 0)
        for name, array in arrays.items():
            engine.cmd(f"set{name}", array)
        engine.cmd("calc")
        assert arrays["Forces"].any()

    return run_step
