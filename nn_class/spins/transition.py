"""The entry points of the default method, for a model or for user-supplied configurations."""

import math
from functools import partial

from nn_class.errors import UserError
from nn_class.logger import ProgressCallback, ignore_progress, rescale_progress
from nn_class.parallel import Communicator
from nn_class.parallel.threads import limit_blas_threads
from nn_class.spins.configurations import Configurations
from nn_class.spins.finite_size import (
    NO_PEAK_REASON,
    NO_SIGNAL_REASON,
    Transition,
    estimate_transition,
)
from nn_class.spins.metropolis import make_rng
from nn_class.spins.model import BetaWindow, Model, validate_sampling_arguments, validate_window
from nn_class.spins.peak import Peak, find_peak, predict_out_of_fold
from nn_class.spins.scan import (
    BETA_COUNT,
    RUN_COUNT,
    BetaScan,
    BetaScanner,
    bin_configurations,
    open_worker_pool,
)
from nn_class.validation import validate_integer

_WINDOW_HALF_WIDTH = 6.5  # in units of the peak's resolution
_MAX_COARSE_SCAN_COUNT = 16


def get_default_window(model: Model) -> BetaWindow:
    """Return the window from beta |J| = 0.05 to 3, where J is the coupling of `model`."""
    energy_scale = abs(model.coupling) or 1
    return 0.05 / energy_scale, 3 / energy_scale


def find_transition(
    model: Model,
    size: int = 32,
    window: BetaWindow | None = None,
    *,
    seed: int = 0,
    sweeps: int | None = None,
    shuffle: bool = False,
    workers: int | Communicator | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Transition:
    """Sample a model at two lattice sizes, and locate its phase transition.

    Args:
        model: The Hamiltonian.
        size: The lattice side L, 4 to 256. The second size is about L / 2, or 2 L if L < 16.
        window: The minimum and maximum beta to search; by default (0.05, 3) / |coupling|.
        seed: A non-negative random seed.
        sweeps: Metropolis sweeps per chain; by default scaled with the model and the size.
        shuffle: Whether to permute the beta labels, as a negative control.
        workers: A process count (None: all CPUs) or a communicator; the result is the same.
        progress: Called with the completed fraction of the work.

    Returns:
        The critical point and its error, or the reason why none was found.

    Raises:
        UserError: If an argument is out of range.

    Example:
        >>> from nn_class.spins import Model
        >>> result = find_transition(Model(), 8, (0.2, 0.8), sweeps=200, workers=1)
        >>> print(f"{result.beta_c:.1f}")  # the exact value is 0.4407
        0.4
    """
    validate_sampling_arguments(size, seed, 1 if sweeps is None else sweeps)
    window = get_default_window(model) if window is None else window
    validate_window(window)
    # Both sizes have the same parity, since an odd size frustrates an antiferromagnet.
    other_size = max(2 * size, 16) if size < 16 else size // 2
    sizes = sorted([size, other_size + (other_size + size) % 2])
    with open_worker_pool(workers, RUN_COUNT) as comm:
        scanner = BetaScanner(model, sweeps, seed, shuffle, comm)
        windows = [window]
        for lattice_size in sizes:
            window_or_reason = _refine_window(scanner, lattice_size, windows[-1], window)
            if isinstance(window_or_reason, str):
                return Transition(reason=window_or_reason)
            windows.append(window_or_reason)
        scans = [
            scanner.run_fine_scan(sizes[0], windows[1], rescale_progress(progress, 0.15, 0.3)),
            scanner.run_fine_scan(sizes[1], windows[2], rescale_progress(progress, 0.3, 1)),
        ]
        return comm.run_on_root(lambda: estimate_transition(scans, window, is_thermal=True))


def find_transition_in(*data: Configurations, shuffle: bool = False, seed: int = 0) -> Transition:
    """Locate a phase transition in user-supplied configurations.

    Args:
        *data: One data set, or two whose lattice sizes differ by a factor of at least 1.4.
        shuffle, seed: As in `find_transition`.

    Returns:
        The critical point and its error, or the reason why none was found.

    Raises:
        UserError: If the data sets are incompatible or have too few samples.
    """
    validate_integer("seed", seed, 0)
    data = tuple(sorted(data, key=lambda dataset: dataset.size))
    sizes = [dataset.size for dataset in data]
    if len(sizes) not in (1, 2) or (len(sizes) == 2 and sizes[1] < 1.4 * sizes[0]):
        raise UserError(f"expected one lattice size, or two sizes in a ratio >= 1.4, got {sizes}")
    is_thermal = data[0].control_name != "parameter"
    if is_thermal != (data[-1].control_name != "parameter"):
        raise UserError("only one data set has temperatures", "Use the same control for both.")
    scans = [bin_configurations(dataset) for dataset in data]
    if shuffle:
        scans = [scan.shuffle_labels(make_rng(seed, scan.size)) for scan in scans]
    window = float(data[-1].beta.min()), float(data[-1].beta.max())
    with limit_blas_threads():
        return estimate_transition(scans, window, is_thermal)


def _refine_window(
    scanner: BetaScanner, size: int, window: BetaWindow, bounds: BetaWindow
) -> BetaWindow | str:
    """Narrow `window` around the peak with coarse scans, or return why `bounds` has no peak.

    The result may extend beyond `bounds`, to include both sides of a peak near one end.
    """
    (low, high), (lower_bound, upper_bound) = window, bounds
    # Each scan narrows the window by about one decade.
    decade_count = int(math.log10(1 + upper_bound * abs(scanner.model.coupling)))
    for iteration in range(_MAX_COARSE_SCAN_COUNT + decade_count):
        scan = scanner.run_coarse_scan(size, (low, high), iteration)
        peak = scanner.comm.run_on_root(partial(_find_coarse_peak, scan))
        if peak is None:
            if (span := high - low) > high / 3:
                return NO_SIGNAL_REASON
            low, high = max(low - 2 * span, 0), high + 2 * span  # too narrow to detect a change
            continue
        radius = max(_WINDOW_HALF_WIDTH * peak.resolution, 2 * peak.spacing)
        is_resolved = peak.spacing < 4 * radius / BETA_COUNT
        if not lower_bound - radius / 2 < peak.beta < upper_bound + radius / 2:
            return NO_PEAK_REASON.format("upper" if peak.beta > upper_bound else "lower")
        if is_resolved and peak.beta < peak.spacing:
            return NO_PEAK_REASON.format("lower")
        is_centred = low <= max(peak.beta - radius / 4, 0) and peak.beta + radius / 4 <= high
        low, high = max(peak.beta - radius, 0), peak.beta + radius
        if is_resolved and is_centred:
            break
    return low, high


def _find_coarse_peak(scan: BetaScan) -> Peak | None:
    scores = predict_out_of_fold(scan, fold_count=2)
    return None if scores is None else find_peak(scan, scores, power=0)
