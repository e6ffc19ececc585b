"""Validation and loading of user-supplied spin configurations."""

import math
import zipfile
import zlib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nn_class.arrays import Floats, Integers
from nn_class.errors import StrPath, UserError, convert_os_errors, locate_errors, quote_text
from nn_class.spins.model import MAX_STATE_COUNT, MIN_SIZE, BetaWindow, validate_window

MAX_FILE_BYTES = 1 << 33
_SPIN_ALIASES = {"spin", "config", "configuration", "conf", "lattice", "sample", "state", "x"}
_CONTROL_ALIASES = {
    "beta": {"beta", "inverse_temperature"},
    "temperature": {"temperature", "temp", "t", "kt"},
    "parameter": {"parameter", "control"},
}
_SHAPE_HINT = (
    "Pass spins of shape (samples, L, L) with a control parameter of shape (samples,), "
    "or (n, samples, L, L) with (n,)."
)
_SAVE_HINT = "Save numeric arrays with numpy.savez(FILE, spins=..., beta=...)."


@dataclass(frozen=True, eq=False)
class Configurations:
    """Spins on square lattices, with a control parameter. Construct with `of` or `load`.

    Attributes:
        states: (samples, L, L), the rank of each spin among the distinct spin values.
        beta: (samples,), the inverse temperature, or the parameter that replaces it.
        control_name: The source of `beta`: "beta", "temperature" or "parameter".
    """

    states: Integers
    beta: Floats
    control_name: str = "beta"

    @property
    def size(self) -> int:
        return int(self.states.shape[1])

    @classmethod
    def of(
        cls,
        spins: ArrayLike,
        beta: ArrayLike | None = None,
        *,
        temperature: ArrayLike | None = None,
        parameter: ArrayLike | None = None,
    ) -> Self:
        """Validate arrays of spins and of exactly one control parameter.

        Args:
            spins: (samples, L, L), (samples, L * L) or (n, samples, L, L); up to 64 values.
            beta, temperature, parameter: The control, (samples,), or (n,) for grouped spins.

        Returns:
            The configurations. Spin values are categorical: 0/1 and -1/+1 are equivalent.

        Raises:
            UserError: If a shape, dtype or value is invalid.
        """
        controls = {"beta": beta, "temperature": temperature, "parameter": parameter}
        names = [name for name, values in controls.items() if values is not None]
        if len(names) != 1:
            raise UserError(f"pass exactly one of beta, temperature and parameter, got {names}")
        (name,) = names
        control = _validate_array(name, controls[name]).astype(float)
        lattices, control = _normalize_shapes(_validate_array("spins", spins), control, name)
        if not (np.abs(control) < 1e100).all():
            raise UserError(f"{name} contains NaN or infinity", "Remove those samples.")
        if name == "temperature" and control.min() < 1e-100:
            raise UserError(f"temperature must be positive, got {control.min():g}")
        if name == "beta" and control.min() < 0:
            hint = "Name the array 'parameter' if it is not an inverse temperature."
            raise UserError(f"beta must be non-negative, got {control.min():g}", hint)
        return cls(_rank_spins(lattices), 1 / control if name == "temperature" else control, name)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read an .npz file.

        Args:
            path: A file with the arrays that `of` takes, under the same names or common aliases.

        Returns:
            The validated configurations.

        Raises:
            UserError: If the file is unreadable, corrupt or too large, or its arrays are invalid.
        """
        with locate_errors(path, None):
            return cls.of(**_identify_arrays(_read_arrays(path)))


def select_window(data: Configurations, window: BetaWindow) -> Configurations:
    """Return the samples of `data` whose beta lies in `window`, including its bounds."""
    validate_window(window)
    low, high = window
    mask = (data.beta >= low * (1 - 1e-6)) & (data.beta <= high * (1 + 1e-6))
    if not mask.any():
        hint = f"The samples range from {data.beta.min():g} to {data.beta.max():g}."
        raise UserError(f"no sample has a beta from {low:g} to {high:g}", hint)
    return replace(data, states=data.states[mask], beta=data.beta[mask])


def _validate_array(name: str, values: object) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise UserError(f"the rows of {name} differ in length", _SHAPE_HINT) from None
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} must contain real numbers, got dtype {array.dtype.name}")
    if array.size == 0:
        raise UserError(f"{name} is empty", _SHAPE_HINT)
    return array


def _normalize_shapes(spins: Integers, control: Floats, name: str) -> tuple[Integers, Floats]:
    """Reshape `spins` to (samples, L, L) and `control` to (samples,)."""
    shapes = f"spins has shape {spins.shape}, and {name} has shape {control.shape}"
    spins, control = np.squeeze(spins), np.squeeze(control)
    if spins.ndim == 2 and control.ndim == 1 and math.isqrt(spins.shape[1]) ** 2 == spins.shape[1]:
        spins = spins.reshape(len(spins), math.isqrt(spins.shape[1]), -1)
    if spins.ndim == 4 and control.shape == spins.shape[:1]:
        if len(set(spins.shape[1:])) == 1:
            hint = f"If the lattices are square, pass {name} with shape {spins.shape[:2]}."
            raise UserError(f"{shapes}: cubic lattices are not supported", hint)
        control = np.repeat(control[:, None], spins.shape[1], axis=1)
    if spins.ndim not in (3, 4) or control.shape != spins.shape[:-2]:
        raise UserError(shapes, _SHAPE_HINT)
    height, width = spins.shape[-2:]
    if height != width or width < MIN_SIZE:
        message = f"lattices must be square with L >= {MIN_SIZE}, got {height} x {width}"
        raise UserError(message, _SHAPE_HINT)
    return spins.reshape(-1, height, width), control.ravel()


def _rank_spins(spins: NDArray[Any]) -> Integers:
    """Number the distinct values from 0. One pass per value is much faster than sorting."""
    if not (np.isfinite(spins.min()) and np.isfinite(spins.max())):
        raise UserError("spins contains NaN or infinity", "Remove those samples.")
    ranks, value = np.zeros(spins.shape, np.uint8), spins.min()
    for _ in range(MAX_STATE_COUNT):
        is_greater = spins > value
        if not is_greater.any():
            return ranks
        ranks += is_greater
        value = np.where(is_greater, spins, spins.max()).min()
    hint = "Use states such as -1/+1, 0/1 or 0 to q-1."
    raise UserError(f"spins must be discrete, got over {MAX_STATE_COUNT} distinct values", hint)


def _read_arrays(path: StrPath) -> dict[str, NDArray[Any]]:
    with convert_os_errors(path, "read", "Check the path."), open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                assert archive.zip is not None
                if sum(member.file_size for member in archive.zip.infolist()) <= MAX_FILE_BYTES:
                    return {name: np.asarray(archive[name]) for name in archive.files}
        except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            if "allow_pickle" in str(error):
                raise UserError("pickled arrays are unsafe to load", _SAVE_HINT) from None
            raise UserError(f"invalid or truncated .npz file ({error})", _SAVE_HINT) from None
    hint = "Use fewer samples, or save the spins as int8."
    raise UserError(f"the uncompressed size exceeds {MAX_FILE_BYTES >> 30} GiB", hint)


def _identify_arrays(arrays: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the arguments of `Configurations.of`, identified by name or else by shape."""
    candidates = {name: array for name, array in arrays.items() if array.size > 1}

    def find_names(aliases: set[str]) -> list[str]:
        return [name for name in candidates if name.lower().removesuffix("s") in aliases]

    def pop_unique(names: list[str], role: str, expected_name: str) -> NDArray[Any]:
        if len(names) != 1:
            shapes = [f"{quote_text(name)} {array.shape}" for name, array in arrays.items()]
            message = f"cannot identify the {role} array; found {', '.join(shapes[:10]) or 'none'}"
            raise UserError(message, f"Name exactly one array {expected_name}.")
        return candidates.pop(names[0])

    lattice_names = [name for name, array in candidates.items() if np.squeeze(array).ndim > 1]
    alias_names = [name for name in find_names(_SPIN_ALIASES) if name in lattice_names]
    spins = pop_unique(find_names({"spin"}) or alias_names or lattice_names, "spin", "'spins'")
    matches = {name: find_names(aliases) for name, aliases in _CONTROL_ALIASES.items()}
    control_name = next((name for name in matches if matches[name]), "parameter")
    names = matches[control_name] or list(candidates)
    control = pop_unique(names, "control", "'beta', 'temperature' or 'parameter'")
    return {"spins": spins, control_name: control}
