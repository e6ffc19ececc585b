"""Finite-size analysis: distinguish a transition from a crossover, and extrapolate beta_c.

Correlations are measured on the Fourier modes of the field [spin = s] - 1/q of each state s. No
mode or state is preferred, so any ordering pattern is detected.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.fft import fft2

from nn_class.arrays import Floats, Integers
from nn_class.spins.model import BetaWindow
from nn_class.spins.peak import Peak, compute_jackknife_error, find_peak, predict_out_of_fold
from nn_class.spins.scan import RUN_COUNT, BetaScan

NO_SIGNAL_REASON = "the network does not predict beta from the configurations better than chance"
NO_PEAK_REASON = "the information on beta has no peak in the window; its maximum is at the {} end"
_CRITICAL_LENGTH_RATIO = 0.3  # minimum xi / L of fluctuations that span the lattice
_ORDERED_LENGTH_RATIOS = 0.5, 0.35  # for even and odd L; an odd L may force a domain wall
_MAX_BIAS = 0.35  # mean of a mode divided by its root mean square
_MAX_FOLDED_BIAS = 0.87  # the absolute value of a zero-mean Gaussian has 0.80
_MAX_BIN_SITE_COUNT = 1 << 21  # larger bins are subsampled to save time


class _FourierModes:
    """The Fourier modes of the stored configurations of `scan`, computed for one bin at a time."""

    def __init__(self, scan: BetaScan) -> None:
        self._spins, indices = scan.spins.view(np.uint8), scan.stored_indices
        self._beta, self._runs = scan.beta[indices], scan.run_indices[indices]
        self._bins = scan.bin_indices[indices]
        self._bin_beta = np.bincount(scan.bin_indices, scan.beta) / np.bincount(scan.bin_indices)
        self._states = np.flatnonzero(np.bincount(self._spins[:: len(indices) // 64 + 1].ravel()))

    def estimate_correlation_length(self, peak: Peak) -> float:
        """Return a lower bound (two standard errors) on xi / L of the fluctuations near `peak`."""
        run_power = np.zeros((RUN_COUNT, peak.size, peak.size))
        for bin_index in np.flatnonzero(np.abs(self._bin_beta - peak.beta) < 1.5 * peak.bandwidth):
            indices = self._select_samples(bin_index)
            beta_offsets = self._beta[indices] - self._beta[indices].mean()
            run_masks = self._runs[indices] == np.arange(RUN_COUNT)[:, None]
            for modes in self._iter_modes(indices):
                modes -= modes.mean(0)
                if np.ptp(beta_offsets) > 0:  # detrend, so drift with beta is not a fluctuation
                    slope = np.tensordot(beta_offsets, modes, 1) / (beta_offsets @ beta_offsets)
                    modes -= np.multiply.outer(beta_offsets, slope)
                run_power += np.tensordot(run_masks, np.abs(modes) ** 2, 1)
        power = run_power.sum(0)
        log_ratios = _compute_log_ratios(np.array([power, *(power - run_power)]), power.argmax())
        lower_bound = log_ratios[0] - 2 * compute_jackknife_error(log_ratios[1:])
        return _compute_length_ratio(lower_bound, peak.size)

    def has_spontaneous_order(self, peak: Peak) -> bool:
        """Test whether a mode spans the lattice just beyond `peak`, and is unbiased before it.

        This also detects order in short chains that never reverse, or at widely spaced beta.
        """
        for direction in (1, -1):
            distances = direction * (self._bin_beta - peak.beta) / max(peak.resolution, 1e-300)
            bins = np.argsort(distances)
            ordered_bins = bins[distances[bins] >= min(2, distances.max())]
            ordered_bins = ordered_bins[distances[ordered_bins] <= distances[ordered_bins[0]] + 3]
            base_bins = bins[distances[bins] <= max(-3, distances.min())]
            if self._has_broken_symmetry(ordered_bins[:4], base_bins[:: len(base_bins) // 16 + 1]):
                return True
        return False

    def _has_broken_symmetry(self, ordered_bins: Integers, base_bins: Integers) -> bool:
        """Compare `ordered_bins` with `base_bins`, which lie on the disordered side."""
        power, means = self._compute_moments(ordered_bins)
        base_power, base_means = self._compute_moments(base_bins)
        spectrum, base_spectrum = power.mean(0), np.median(base_power, axis=0)
        mode, size = (spectrum - base_spectrum).argmax(), len(spectrum)
        i, j = divmod(mode, size)
        length = _compute_length_ratio(_compute_log_ratios(spectrum[None], mode)[0], size)
        if length < _ORDERED_LENGTH_RATIOS[size % 2] or spectrum[i, j] < 3 * base_spectrum[i, j]:
            return False
        # An external field would bias the disordered phase in the direction of the order parameter.
        order_parameter = means[..., i, j].sum(0)
        scale = np.linalg.norm(order_parameter) * np.sqrt(base_power[:, i, j])
        bias = (base_means[..., i, j] @ order_parameter.conj()).real / np.maximum(scale, 1e-30)
        if mode == 0:  # samples may have been flipped so that one state is always the majority
            counts = np.array([(self._spins == state).sum((1, 2)) for state in self._states])
            if (counts == counts.max(0)).all(1).any():
                return bool(np.median(bias) < _MAX_FOLDED_BIAS)
        sample_count = sum(len(self._select_samples(bin_index)) for bin_index in base_bins)
        error = max(bias.std() / math.sqrt(max(len(bias) - 1, 1)), 1 / math.sqrt(sample_count))
        return bool(np.median(bias) < _MAX_BIAS and bias.mean() < 4 * error)

    def _select_samples(self, bin_index: np.intp) -> Integers:
        indices = np.flatnonzero(self._bins == bin_index)
        return indices[:: len(indices) * self._spins[0].size // _MAX_BIN_SITE_COUNT + 1]

    def _iter_modes(self, indices: Integers) -> Iterator[NDArray[Any]]:
        """Yield (samples, L, L) for each state. The second of two states only negates the first."""
        for state in self._states[: 1 if len(self._states) == 2 else None]:
            yield fft2((self._spins[indices] == state) - np.float32(1 / len(self._states)))

    def _compute_moments(self, bins: Integers) -> tuple[Floats, NDArray[Any]]:
        """Return the mean power, (bins, L, L), and the mean modes, (bins, states, L, L)."""
        power, means = np.zeros((len(bins), *self._spins.shape[1:])), []
        for bin_index, bin_power in zip(bins, power, strict=True):
            for modes in self._iter_modes(self._select_samples(bin_index)):
                bin_power += (np.abs(modes) ** 2).mean(0)
                means.append(modes.mean(0))
        return power, np.reshape(means, (len(bins), -1, *power.shape[1:]))


def _compute_log_ratios(spectra: Floats, mode: np.intp) -> Floats:
    """Return log(P(k) / P(k + 2 pi / L)) of `spectra`, (n, L, L), at the flat index `mode`."""
    size = spectra.shape[1]
    i, j = divmod(int(mode), size)
    # Use the weaker neighbour on each axis, since an incommensurate wave leaks into two modes.
    row_power = np.minimum(spectra[:, i - 1, j], spectra[:, (i + 1) % size, j])
    column_power = np.minimum(spectra[:, i, j - 1], spectra[:, i, (j + 1) % size])
    floor = 1e-9 * spectra.max() + 1e-100
    return np.asarray(np.log((spectra[:, i, j] + floor) / ((row_power + column_power) / 2 + floor)))


def _compute_length_ratio(log_ratio: float, size: int) -> float:
    """Return xi / L for the second-moment length xi = sqrt(P(k) / P(k') - 1) / (2 sin(pi / L))."""
    return math.sqrt(max(math.expm1(log_ratio), 0)) / (2 * size * math.sin(math.pi / size))


@dataclass(frozen=True)
class LatticeResult:
    """The measurements at one lattice size."""

    peak: Peak
    correlation_length: float  # lower bound on xi / L at the peak
    has_spontaneous_order: bool


@dataclass(frozen=True)
class Transition:
    """The result of the default method. `str` gives the last line of the command's output.

    Attributes:
        beta_c: The critical inverse temperature. It and the errors are None unless `found`.
        statistical_error, finite_size_error: The components of `error`, added in quadrature.
        reason: Why no transition was found, or "".
        lattice_results: The measurements at each lattice size, in increasing order.
    """

    beta_c: float | None = None
    statistical_error: float | None = None
    finite_size_error: float | None = None  # includes the error from the spacing of beta
    reason: str = ""
    lattice_results: tuple[LatticeResult, ...] = ()

    @property
    def found(self) -> bool:
        return self.beta_c is not None

    @property
    def error(self) -> float | None:
        if self.statistical_error is None or self.finite_size_error is None:
            return None
        return math.hypot(self.statistical_error, self.finite_size_error)

    def __str__(self) -> str:
        if self.beta_c is None or self.error is None:
            return f"no transition found: {self.reason}"
        return f"beta_c = {format_with_error(self.beta_c, self.error)}"


def format_with_error(value: float, error: float) -> str:
    """Return "`value` +- `error`", rounded to two significant digits of the error."""
    decimal_count = max(1 - math.floor(math.log10(error)), 0) if error > 0 else 4
    return f"{value:.{decimal_count}f} +- {error:.{decimal_count}f}"


def estimate_transition(
    scans: Sequence[BetaScan], window: BetaWindow, is_thermal: bool
) -> Transition:
    """Locate the peak at each lattice size, test it, and extrapolate it to infinite size.

    Args:
        scans: One or two scans, in order of increasing lattice size.
        window: The range of beta in which a transition is accepted.
        is_thermal: Whether beta is an inverse temperature, rather than another control parameter.

    Returns:
        The critical point and its errors, or the reason for rejecting the peak.
    """
    # Powers 1 and 2 treat beta and temperature equally. On the exact Ising curves, the peak with 2
    # (that of the heat capacity) lies nearest to its limit, and the peak with 1 extrapolates best.
    power = 0 if not is_thermal else 2 if len(scans) == 1 else 1
    results: tuple[LatticeResult, ...] = ()
    for scan in scans:
        if (scores := predict_out_of_fold(scan)) is None:
            return Transition(reason=NO_SIGNAL_REASON, lattice_results=results)
        peak, modes = find_peak(scan, scores, power), _FourierModes(scan)
        length = modes.estimate_correlation_length(peak)
        results += (LatticeResult(peak, length, modes.has_spontaneous_order(peak)),)
    if not peak.is_significant:
        reason = NO_PEAK_REASON.format("upper" if peak.beta > peak.grid.mean() else "lower")
    elif not (length >= _CRITICAL_LENGTH_RATIO or results[-1].has_spontaneous_order):
        reason = (
            f"the peak near beta {peak.beta:.3g} is a crossover: its correlations do not span "
            "the lattice, and there is no spontaneous order"
        )
    else:
        beta_c, statistical_error, finite_size_error = _extrapolate_peaks(results[0].peak, peak)
        if window[0] <= beta_c <= window[1]:
            return Transition(beta_c, statistical_error, finite_size_error, "", results)
        reason = f"the nearest candidate is outside the window, near beta {beta_c:.3g}"
    return Transition(reason=reason, lattice_results=results)


def _extrapolate_peaks(small_lattice_peak: Peak, peak: Peak) -> tuple[float, float, float]:
    """Return beta_c, its statistical error, and its error from finite size and the spacing of beta.

    The distance of a peak from beta_c scales like its resolution: as L**(-1/nu), or as 1/L**2 at a
    first-order transition. So linear extrapolation to zero resolution needs no critical exponent.
    """
    spacing_error = peak.spacing / 3 if peak.spacing > peak.resolution else 0
    is_usable = small_lattice_peak is not peak and small_lattice_peak.is_significant
    if not is_usable or small_lattice_peak.resolution < 1.3 * peak.resolution:
        return peak.beta, peak.error, math.hypot(2 / 3 * peak.resolution, spacing_error)
    weight = peak.resolution / (small_lattice_peak.resolution - peak.resolution)
    shift = weight * (peak.beta - small_lattice_peak.beta)
    statistical_error = math.hypot((1 + weight) * peak.error, weight * small_lattice_peak.error)
    extrapolation_error = max(abs(shift) / 3, peak.resolution / 8)
    return peak.beta + shift, statistical_error, math.hypot(extrapolation_error, spacing_error)
