"""The method of Tanaka and Tomiya, "Detection of phase transition via convolutional neural
networks": classify beta into 100 classes, and fit a step to the summed output weights W_sum."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from nn_class.arrays import Booleans, Floats, Integers
from nn_class.errors import UserError
from nn_class.logger import ProgressCallback, ignore_progress
from nn_class.parallel import Communicator
from nn_class.spins.configurations import Configurations
from nn_class.spins.finite_size import format_with_error
from nn_class.spins.metropolis import make_rng, sample
from nn_class.spins.model import BetaWindow, Model, validate_sampling_arguments, validate_window
from nn_class.spins.paper.networks import CLASS_COUNT, SpinNetwork, encode_inputs
from nn_class.spins.scan import open_worker_pool
from nn_class.validation import validate_integer

NODE_COUNTS = {"CNN": 5, "FC": 80}
DEFAULT_WINDOW, DEFAULT_FIELD, DEFAULT_SWEEP_COUNT = (0.2, 10.0), -0.03, 200
RUN_COUNT, _SAMPLE_COUNT, _STEP_COUNT = 5, 10_000, 10_000
_MIN_CLASS_COUNT, _MAX_FEATURE_COUNT = 6, 1 << 16


@dataclass(frozen=True)
class StepFit:
    """The function amplitude * tanh(steepness * (beta - beta_c)) - offset."""

    amplitude: float
    offset: float
    steepness: float
    beta_c: float
    r_squared: float

    def __call__(self, beta: Floats) -> Floats:
        return self.amplitude * np.tanh(self.steepness * (beta - self.beta_c)) - self.offset


def fit_step(beta: Floats, values: Floats) -> StepFit:
    """Fit a step to `values` by least squares, with beta_c within the increasing `beta`.

    Amplitude and offset are solved linearly. A grid search initialises the others,
    because the loss has many local minima.
    """
    span = beta[-1] - beta[0]
    x, y = (beta - beta[0]) / span, values - values.mean(dtype=float)

    def fit_amplitude(parameters: Floats) -> tuple[Floats, Floats]:
        centre, log_slope = parameters[..., None]
        basis = np.tanh(np.exp(log_slope) * (x - centre))
        basis -= basis.mean(-1, keepdims=True)
        amplitude = basis @ y / (basis**2).sum(-1)
        return amplitude, y - amplitude[..., None] * basis

    def compute_residuals(parameters: Floats) -> Floats:
        return fit_amplitude(parameters)[1]

    bounds = (0, 0), (1, np.log(2 * len(beta)))
    grid = np.stack(np.meshgrid(*np.linspace(*bounds, 41).T)).reshape(2, -1)
    start = grid[:, (compute_residuals(grid) ** 2).sum(1).argmin()]
    optimum = least_squares(compute_residuals, start, bounds=bounds).x
    (centre, log_slope), (amplitude, residuals) = optimum, fit_amplitude(optimum)
    offset = (amplitude * np.tanh(np.exp(log_slope) * (x - centre)) - values).mean()
    steepness, beta_c = np.exp(log_slope) / span, beta[0] + centre * span
    r_squared = 1 - residuals @ residuals / (y @ y or 1)
    return StepFit(*map(float, (amplitude, offset, steepness, beta_c, r_squared)))


def assign_beta_classes(beta: Floats, state_count: int) -> tuple[Integers, Floats]:
    """Return the class label of each of `beta`, (samples,), and the class centres, (100,).

    There are 98 equal classes between two unbounded ones. If `beta` spans a window as wide as the
    paper's, the edges are those of its eq. 35, doubled for a `state_count` over 2. Otherwise the
    98 classes cover all of `beta`.
    """
    low, high = min(float(beta.min()), 0), float(beta.max() + 1e-9 * np.ptp(beta))
    if 0 <= beta.min() < 0.5 and beta.max() >= 5:
        low, high = 0, 1 if state_count == 2 else 2
    centres = low + (np.arange(CLASS_COUNT) - 0.5) * (high - low) / (CLASS_COUNT - 2)
    return np.searchsorted(np.linspace(low, high, CLASS_COUNT - 1), beta, "right"), centres


@dataclass(frozen=True, eq=False)
class TrainedRun:
    """One trained network, and the fit to its W_sum."""

    network: SpinNetwork
    class_centres: Floats  # (CLASS_COUNT,)
    fit_mask: Booleans  # (CLASS_COUNT,): the bounded classes that have samples
    w_sum: Floats  # (CLASS_COUNT,), the paper's eq. 59
    fit: StepFit


@dataclass(frozen=True, eq=False)
class PaperResult:
    """The result of one network architecture at one lattice size.

    Attributes:
        name, size: "CNN" or "FC", and the lattice side L.
        runs, controls: The networks trained on the true labels, and on shuffled labels.
    """

    name: str
    size: int
    runs: tuple[TrainedRun, ...]
    controls: tuple[TrainedRun, ...]

    @property
    def beta_c(self) -> float:
        """The median of the runs, since a run whose filter sums are all negative is an outlier."""
        return float(np.median([run.fit.beta_c for run in self.runs]))

    @property
    def spread(self) -> float:
        """The runs' standard deviation, from their median absolute deviation. It excludes bias."""
        return 1.4826 * float(np.median([abs(run.fit.beta_c - self.beta_c) for run in self.runs]))

    @property
    def control_beta_c(self) -> float:
        """The median beta_c on shuffled labels."""
        return float(np.median([run.fit.beta_c for run in self.controls]))

    @property
    def median_run(self) -> TrainedRun:
        return min(self.runs, key=lambda run: abs(run.fit.beta_c - self.beta_c))

    @property
    def doubt(self) -> str:
        """The reason why the fit is not evidence of a transition, or "" if it passes all checks."""
        low, high = self.median_run.class_centres[self.median_run.fit_mask][[0, -1]]
        margin = (high - low) / 20
        (r_squared, steepness), (control_r_squared, control_steepness) = (
            np.median([(run.fit.r_squared, run.fit.steepness) for run in runs], axis=0)
            for runs in (self.runs, self.controls)
        )
        if r_squared < 0.8:
            return f"the step explains only {r_squared:.0%} of the variance of W_sum"
        if control_r_squared > 0.5 and steepness < 2.5 * control_steepness:
            return "shuffled labels give nearly as steep a step"
        if not low + margin < self.beta_c < high - margin:
            return "the step lies at a boundary of the window"
        return "the runs disagree on beta_c" if self.spread > 2 * margin else ""

    def __str__(self) -> str:
        if self.doubt:
            return f"no transition found: the fit at {self.beta_c:.3g} is unreliable: {self.doubt}"
        return f"beta_c = {format_with_error(self.beta_c, self.spread)}"


def paper_method(
    model: Model,
    size: int = 32,
    window: BetaWindow = DEFAULT_WINDOW,
    *,
    seed: int = 0,
    sweeps: int = DEFAULT_SWEEP_COUNT,
    shuffle: bool = False,
    workers: int | Communicator | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, PaperResult]:
    """Train Tanaka and Tomiya's two networks on each of five independently sampled data sets.

    Args:
        model: The Hamiltonian. The paper uses ``Model(field=-0.03)``.
        size, window: The lattice side L, and the positive range of beta to sample.
        seed, sweeps, shuffle, workers, progress: As in `find_transition`.

    Returns:
        The results under the keys "CNN" and "FC".

    Raises:
        UserError: If an argument is out of range, or a network would exceed 65,536 inputs.
    """
    validate_paper_arguments(model, size, window, seed, sweeps)

    def sample_run(run_index: int) -> Configurations:
        return sample_training_set(model, size, window, seed * RUN_COUNT + run_index, sweeps)

    return _train_runs(sample_run, size, seed, shuffle, workers, progress)


def paper_method_in(
    data: Configurations,
    *,
    seed: int = 0,
    shuffle: bool = False,
    workers: int | Communicator | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, PaperResult]:
    """Train Tanaka and Tomiya's two networks five times on user-supplied configurations.

    Args:
        data: The training set of every run.
        seed, shuffle, workers, progress: As in `find_transition`.

    Returns:
        The results under the keys "CNN" and "FC".

    Raises:
        UserError: If `data` has too few values of beta, or a network would exceed 65,536 inputs.
    """
    _validate_feature_count(data.size, int(data.states.max()) + 1)
    validate_integer("seed", seed, 0)
    return _train_runs(lambda _: data, data.size, seed, shuffle, workers, progress)


def validate_paper_arguments(
    model: Model, size: int, window: BetaWindow, seed: int, sweeps: int
) -> None:
    """Check the arguments of the paper's method before any sampling.

    Args:
        model, size, window, seed, sweeps: As in `paper_method`.

    Raises:
        UserError: If an argument is outside its supported range.
    """
    validate_sampling_arguments(size, seed, sweeps)
    validate_window(window)
    if window[0] < 1e-100:
        hint = "The paper's samples are evenly spaced in 1 / beta."
        raise UserError(f"the beta window must start above 0, got {window[0]:g}", hint)
    _validate_feature_count(size, model.state_count)


def _validate_feature_count(size: int, state_count: int) -> None:
    feature_count = size**2 * (state_count if state_count > 2 else 1)
    if feature_count > _MAX_FEATURE_COUNT:
        message = f"the FC network allows {_MAX_FEATURE_COUNT:,} inputs, got {feature_count:,}"
        raise UserError(message, "Use a smaller lattice, or the default method.")


def sample_training_set(
    model: Model, size: int, window: BetaWindow, seed: int, sweeps: int
) -> Configurations:
    """Return the paper's training set (eq. 28): 10,000 samples, evenly spaced in temperature.

    Args:
        model, size, window, seed, sweeps: As in `paper_method`, already validated.
    """
    beta = 1 / np.linspace(1 / window[1], 1 / window[0], _SAMPLE_COUNT, endpoint=False)
    return Configurations.of(sample(model, size, beta, sweeps=sweeps, seed=seed), beta)


def train_single_filter_cases(data: Configurations, seed: int) -> list[TrainedRun]:
    """Train one-filter CNNs on `data` from `seed`; return the first with each sign of the sum."""
    runs_by_sign: dict[bool, TrainedRun] = {}
    for attempt_index in range(20):
        run = _train_network(data, "CNN", 1, False, make_rng(seed, attempt_index))
        runs_by_sign.setdefault(bool(run.network.filter_sums[0] < 0), run)
        if len(runs_by_sign) == 2:
            break
    return [runs_by_sign[is_negative] for is_negative in sorted(runs_by_sign)]


def _train_runs(
    get_data: Callable[[int], Configurations],
    size: int,
    seed: int,
    shuffle: bool,
    workers: int | Communicator | None,
    progress: ProgressCallback,
) -> dict[str, PaperResult]:
    def train_run(run_index: int) -> dict[str, list[TrainedRun]]:
        """Return a run and its control for each network."""
        data, rng = get_data(run_index), make_rng(seed, size, run_index, 0)
        return {
            name: [
                _train_network(data, name, node_count, shuffle, rng),
                _train_network(data, name, node_count, True, rng),
            ]
            for name, node_count in NODE_COUNTS.items()
        }

    with open_worker_pool(workers, RUN_COUNT) as comm:
        runs = comm.broadcast(comm.map_in_order(train_run, range(RUN_COUNT), progress))
    pairs = {name: [run[name] for run in runs] for name in NODE_COUNTS}
    return {name: PaperResult(name, size, *zip(*pairs[name], strict=True)) for name in pairs}


def _train_network(
    data: Configurations, name: str, node_count: int, shuffle: bool, rng: np.random.Generator
) -> TrainedRun:
    """Train the network `name` with `node_count` filters or hidden nodes, and fit its W_sum."""
    state_count = int(data.states.max()) + 1
    beta = rng.permutation(data.beta) if shuffle else data.beta
    labels, centres = assign_beta_classes(beta, state_count)
    fit_mask = np.bincount(labels, minlength=CLASS_COUNT) > 0
    fit_mask[[0, -1]] = False
    if fit_mask.sum() < _MIN_CLASS_COUNT:
        message = f"the fit needs samples in {_MIN_CLASS_COUNT} beta classes, got {fit_mask.sum()}"
        raise UserError(message, "Pass more values of beta, over a wider window.")
    # Encode two states as one channel of +-1, and more states as one channel each.
    channel_states = np.array(range(state_count) if state_count > 2 else [1], np.uint8)
    signs: Integers = (data.states[:, None] == channel_states[:, None, None]).view(np.int8) * 2 - 1
    inputs = encode_inputs(signs, name == "CNN")
    network = SpinNetwork(node_count, inputs, rng)
    network.train_on_samples(inputs, labels, rng.integers(len(labels), size=_STEP_COUNT))
    w_sum = network.weights.sum(0, dtype=float)
    fit = fit_step(centres[fit_mask], w_sum[fit_mask])
    return TrainedRun(network, centres, fit_mask, w_sum, fit)
