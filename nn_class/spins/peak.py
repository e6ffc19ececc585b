"""The peak of the score's Fisher information about beta, at one lattice size."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from nn_class.arrays import Booleans, Floats
from nn_class.spins.beta_estimator import train_filter
from nn_class.spins.scan import RUN_COUNT, BetaScan

_BANDWIDTH_FACTOR = 1.5  # standard deviation of the Gaussian kernel, in units of the resolution
_TRAINING_SIZE, _GRID_SIZE = 1500, 241


def compute_jackknife_error(estimates: Floats) -> Floats:
    """Return the standard error from leave-one-run-out `estimates`, (runs, ...)."""
    return np.asarray(math.sqrt(len(estimates) - 1) * estimates.std(0))


def predict_out_of_fold(scan: BetaScan, fold_count: int = RUN_COUNT) -> Floats | None:
    """Score each sample with a filter that was not trained on the sample's run.

    Args:
        scan: The samples of one lattice size.
        fold_count: The number of filters; each has an equal subset of the runs held out.

    Returns:
        The scores, (samples,), or None if they do not increase significantly with beta.
    """
    counts = scan.pattern_counts
    centred_counts, scores = counts - counts.mean(0), np.zeros(len(counts))
    permutation = np.random.default_rng(0).permutation(len(counts))
    for fold in range(fold_count):
        is_held_out = scan.run_indices % fold_count == fold
        indices = np.roll(permutation, fold * _TRAINING_SIZE)
        indices = indices[~is_held_out[indices]][:_TRAINING_SIZE]
        fold_scores = centred_counts @ train_filter(counts[indices], scan.beta[indices])
        scores[is_held_out] = fold_scores[is_held_out] / (fold_scores.std() or 1)
    # Correlating with the bin index keeps a few extreme values of beta from dominating.
    correlation = np.corrcoef(scores, scan.bin_indices)[0, 1] if np.ptp(scores) else 0
    return scores if correlation > np.clip(5 / math.sqrt(len(scores)), 0.1, 0.8) else None


class _ScoreCurve:
    """The mean score of the samples in `mask`, as a piecewise linear function of beta."""

    def __init__(self, scan: BetaScan, scores: Floats, mask: Booleans) -> None:
        bins, beta, scores = scan.bin_indices[mask], scan.beta[mask], scores[mask]
        sizes = np.bincount(bins)
        self.beta, means = np.bincount(bins, beta) / sizes, np.bincount(bins, scores) / sizes
        self.slopes = np.diff(means) / np.diff(self.beta)
        residuals = scores - np.interp(beta, self.beta, means)
        variances = np.bincount(bins, residuals**2) / np.maximum(sizes - 1, 1)
        self.variances = (variances[1:] + variances[:-1]) / 2
        self.midpoints = (self.beta[1:] + self.beta[:-1]) / 2

    def smooth_values(self, values: Floats, centres: Floats, bandwidth: float | Floats) -> Floats:
        """Return Gaussian averages at `centres` of `values`, which are constant between bins."""
        weights = np.diff(ndtr((self.beta - centres[:, None]) / np.reshape(bandwidth, (-1, 1))))
        return np.asarray(weights @ values / weights.sum(1))

    def get_spacing(self, beta: float) -> float:
        """Return the widest of the three intervals between bins that are nearest to `beta`."""
        index = int(np.searchsorted(self.beta[1:-1], beta))
        return float(np.diff(self.beta)[max(index - 1, 0) : index + 2].max())

    def find_steepest_point(self) -> tuple[float, float, float]:
        """Return the beta of maximum slope, the resolution there, and a matching bandwidth."""
        span = float(self.beta[-1] - self.beta[0])
        bandwidth = span / 8
        for _ in range(12):
            # Widen the kernel only where the bins are sparse, to preserve resolution elsewhere.
            bandwidths = np.maximum(bandwidth, np.diff(self.beta) / 2)
            slopes = self.smooth_values(self.slopes, self.midpoints, bandwidths)
            i = slopes.argmax()
            variance = self.smooth_values(self.variances, self.midpoints[[i]], bandwidths[i])[0]
            resolution = math.sqrt(variance) / max(slopes[i], 1e-300)
            bandwidth = min(max(_BANDWIDTH_FACTOR * resolution, bandwidth / 3), span)
        beta = float(self.midpoints[i])
        return beta, resolution, max(bandwidth, self.get_spacing(beta) / 2)


@dataclass(frozen=True, eq=False)
class Peak:
    """The maximum of the smoothed slope beta**power * d<S>/d(beta) of the score S."""

    size: int
    beta: float
    error: float  # jackknife standard error of `beta`
    resolution: float  # sd(S) / (d<S>/d(beta)): the uncertainty of beta from one configuration
    bandwidth: float  # of the Gaussian kernel
    spacing: float  # between the sampled values of beta near the peak
    is_significant: bool  # whether the slope is significantly lower on both sides
    grid: Floats  # (points,): values of beta
    information: Floats  # (points,): the slope, scaled to 1 / resolution**2 at the peak
    information_error: Floats


def find_peak(scan: BetaScan, scores: Floats, power: int) -> Peak:
    """Locate the peak of the slope of the mean score with respect to beta.

    Args:
        scan: The samples of one lattice size.
        scores: Their out-of-fold scores, (samples,).
        power: The exponent of beta that weights the slope.

    Returns:
        The peak, with jackknife errors over the runs.
    """
    curve = _ScoreCurve(scan, scores, scan.run_indices >= 0)
    centre, resolution, bandwidth = curve.find_steepest_point()
    low, high = centre - 6 * bandwidth, centre + 6 * bandwidth
    grid = np.linspace(max(curve.beta[0], low), min(curve.beta[-1], high), _GRID_SIZE)
    # Row 0 uses all runs, and each later row omits one run for the jackknife.
    slopes = np.empty((1 + RUN_COUNT, _GRID_SIZE))
    for row, omitted_run in zip(slopes, range(-1, RUN_COUNT), strict=True):
        replicate = _ScoreCurve(scan, scores, scan.run_indices != omitted_run)
        weighted_slopes = replicate.slopes * replicate.midpoints**power
        row[:] = replicate.smooth_values(weighted_slopes, grid, bandwidth)
    is_central = np.abs(grid - centre) <= 2 * bandwidth
    beta, *replicate_beta = (_interpolate_maximum(grid[is_central], y[is_central]) for y in slopes)
    peak_index = int(np.abs(grid - beta).argmin())
    height, decreases = abs(slopes[0, peak_index]), slopes[:, [peak_index]] - slopes
    is_lower = decreases[0] > np.maximum(3 * compute_jackknife_error(decreases[1:]), 0.05 * height)
    scale = 1 / max(height * resolution**2, 1e-300) if resolution else 1
    return Peak(
        scan.size,
        beta,
        float(compute_jackknife_error(np.array(replicate_beta))),
        resolution,
        bandwidth,
        curve.get_spacing(beta),
        bool(is_lower[:peak_index].any() and is_lower[peak_index:].any()),
        grid,
        scale * slopes[0],
        scale * compute_jackknife_error(slopes[1:]),
    )


def _interpolate_maximum(x: Floats, y: Floats) -> float:
    """Return the x of the vertex of the parabola through the highest point and its neighbours."""
    i = int(y.argmax())
    if not 0 < i < len(x) - 1:
        return float(x[i])
    left_step, right_step = y[i] - y[i - 1], y[i] - y[i + 1]
    return float(x[i] + (x[1] - x[0]) * (left_step - right_step) / (2 * (left_step + right_step)))
