"""Evaluation and monitoring of a bias during one simulation, independent of the MD engine."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from nn_class.arrays import Floats
from nn_class.errors import StrPath, UserError
from nn_class.formats.logs import ColvarWriter
from nn_class.formats.names import make_class_identifiers
from nn_class.geometry.frame import Frame, select_types
from nn_class.parallel import Communicator
from nn_class.parallel.threads import limit_blas_threads
from nn_class.sampling.biases import Bias, EngineSettings
from nn_class.sampling.variables import FractionEvaluator, Variable
from nn_class.structures.model import StructureModel, load_model, load_reference_model
from nn_class.validation import validate_integer
lazy from nn_class.classifier import Classifier

type Precision = Literal["single", "double"]

_DTYPE_BY_PRECISION = {"single": np.float32, "double": np.float64}
_FRACTION_TOLERANCE = 0.2
_MISMATCHES_BEFORE_WARNING = 3  # consecutive checks; shorter mismatches are normal in nucleation


class Disagreement(UserWarning):
    """The biased network and the reference network (`judge`) report different phase fractions."""


class BiasMonitor:
    """Logs `variables` every `interval` steps, and compares their phases with a reference network.

    A bias can reach configurations that its own network misclassifies as the target phase.
    """

    def __init__(
        self,
        variables: Sequence[Variable],
        log_path: StrPath | None,
        interval: int,
        reference_weights: StrPath | Classifier | None,
    ) -> None:
        self._variables, self._interval = variables, validate_integer("every", interval, 1)
        self._reference_model = _select_reference_model(variables, reference_weights)
        self._column_names = _make_unique_names(variables)
        self._writer = None if log_path is None else ColvarWriter(log_path)
        self._last_step: int | None = None
        self._mismatch_counts, self._warned_phases = Counter[str](), set[str]()
        self.is_species_required = not self._reference_model.descriptors.positions_only or any(
            variable.softened_model.is_species_required for variable in variables
        )

    def record_step(
        self, frame: Frame, step: int, values: Floats, energy: float, hard_fractions: list[Floats]
    ) -> None:
        """Check and log the first step, and each later step that the interval divides.

        Args:
            frame, step: The current atoms and step number.
            values, energy: The variables' values, shape (variable_count,), and the bias energy.
            hard_fractions: For each variable, its network's class fractions, shape (class_count,).
        """
        if self._last_step is not None and (step % self._interval or step == self._last_step):
            return
        self._last_step = step
        row = {"step": step, **dict(zip(self._column_names, values, strict=True)), "bias": energy}
        reference_by_types: dict[tuple[str, ...], dict[str, float]] = {}
        for variable, fractions in zip(self._variables, hard_fractions, strict=True):
            types = variable.softened_model.types
            if types not in reference_by_types:
                atoms, *_ = select_types(frame, types)
                reference_by_types[types] = self._reference_model.classify_frame(atoms)[0].fractions
            for phase, index in zip(variable.phases, variable.output_indices, strict=True):
                if (column := f"biased.{_format_column_name(phase, types)}") not in row:
                    row[column] = fractions[index]
                    self._check_fraction(phase, step, fractions[index], reference_by_types[types])
        for types, reference_fractions in reference_by_types.items():
            for phase, fraction in reference_fractions.items():
                row[f"judge.{_format_column_name(phase, types)}"] = fraction
        if self._writer is not None:
            self._writer.write_row(row)

    def _check_fraction(
        self, phase: str, step: int, fraction: float, reference_fractions: dict[str, float]
    ) -> None:
        if phase in self._warned_phases:
            return
        fraction_by_name = {name.casefold(): value for name, value in reference_fractions.items()}
        if (expected := fraction_by_name.get(phase.casefold())) is None:
            warning = UserWarning(
                f"no independent network checks {phase}, since the judge network lacks that class\n"
                "  Train a second network on other descriptors or frames, and pass it as judge=."
            )
        else:
            counts = self._mismatch_counts
            counts[phase] = (
                counts[phase] + 1 if abs(fraction - expected) > _FRACTION_TOLERANCE else 0
            )
            if counts[phase] < _MISMATCHES_BEFORE_WARNING:
                return
            warning = Disagreement(
                f"at step {step}, the biased network finds {fraction:.0%} {phase}, but the judge "
                f"network {expected:.0%}\n  The biased network may misclassify these atoms. Use a "
                "weaker or slower bias, and check the phase after detaching it."
            )
        self._warned_phases.add(phase)
        warnings.warn(warning, stacklevel=1)


def _format_column_name(phase: str, types: Sequence[str]) -> str:
    return make_class_identifiers([" ".join([phase, *types])])[0]


def _select_reference_model(
    variables: Sequence[Variable], weights: StrPath | Classifier | None
) -> StructureModel:
    """Load `weights`, or for None a built-in network that none of `variables` uses."""
    biased_models = [variable.softened_model.model for variable in variables]
    if weights is None and any(model.weights_name is None for model in biased_models):
        return load_reference_model()
    reference_model = load_model(weights, None, None, warnings.warn)
    first_layer = reference_model.network.layers[0]
    if any(np.array_equal(first_layer, model.network.layers[0]) for model in biased_models):
        raise UserError("judge must differ from the biased network", "Pass another, or omit it.")
    return reference_model


def _make_unique_names(variables: Sequence[Variable]) -> list[str]:
    """Return a column name for each variable. Distinct variables with equal names are numbered."""
    name_by_id: dict[int, str] = {}
    for variable in variables:
        used_names = {"step", "bias", *name_by_id.values()}
        candidates = (variable.name, *(f"{variable.name}_{i + 2}" for i in range(len(used_names))))
        name_by_id.setdefault(id(variable), next(x for x in candidates if x not in used_names))
    return [name_by_id[id(variable)] for variable in variables]


class BiasResult(NamedTuple):
    """The contribution of a bias in one step, in the simulation's units."""

    energy: float
    forces: Floats  # (atom_count, 3)
    virial: Floats  # (3, 3), the negative derivative of the energy with respect to the strain
    values: Floats  # (variable_count,)


class BiasedRun:
    """Applies `bias` to the frames of one run, with the work divided among the ranks of `comm`."""

    def __init__(
        self,
        bias: Bias,
        log_path: StrPath | None,
        interval: int,
        reference_weights: StrPath | Classifier | None,
        get_engine_settings: Callable[[], EngineSettings],
        precision: Precision,
        comm: Communicator,
    ) -> None:
        if not isinstance(bias, Bias):
            raise UserError(f"bias must be a Bias, such as a Restraint, got {bias!r:.60}")
        if precision not in _DTYPE_BY_PRECISION:
            raise UserError(f"precision must be 'single' or 'double', got {precision!r}")
        self._bias, self._get_engine_settings, self._comm = bias, get_engine_settings, comm
        models = [variable.softened_model for variable in bias.variables]
        self._model_keys = [model.cache_key for model in models]
        self._evaluators = {
            key: FractionEvaluator(model, comm, _DTYPE_BY_PRECISION[precision])
            for key, model in dict(zip(self._model_keys, models, strict=True)).items()
        }
        with comm.synchronize_errors():
            self._monitor = BiasMonitor(bias.variables, log_path, interval, reference_weights)
        self.is_species_required, self._has_started = self._monitor.is_species_required, False

    def compute_bias(self, frame: Frame, step: int) -> BiasResult:
        """Return the bias at `step`. Every rank passes the whole `frame`, and gets the result."""
        keys = self._model_keys
        with limit_blas_threads():
            results = {key: evaluate(frame) for key, evaluate in self._evaluators.items()}
            evaluations = [
                variable.evaluate_outputs(results[key].soft_fractions)
                for variable, key in zip(self._bias.variables, keys, strict=True)
            ]
            values = np.array([value for value, _ in evaluations])
            hard_fractions = [results[key].hard_fractions for key in keys]
            energy, grad_values = self._comm.run_on_root(
                lambda: self._evaluate_bias(frame, step, values, hard_fractions)
            )
            grad_fractions = {key: np.zeros_like(results[key].soft_fractions) for key in keys}
            for key, factor, (_, grad_outputs) in zip(keys, grad_values, evaluations, strict=True):
                grad_fractions[key] += factor * grad_outputs
            # Each term stacks the forces, (atom_count, 3), on the virial, (3, 3).
            terms = [np.vstack(results[key].backward(-grad_fractions[key])) for key in results]
        totals = self._comm.allreduce_sum(np.sum(terms, axis=0))
        return BiasResult(energy, totals[:-3], totals[-3:], values)

    def finish_run(self) -> None:
        """Finalise the bias, if it has been evaluated."""
        if self._has_started:
            self._has_started = False
            self._bias.finish_run()

    def _evaluate_bias(
        self, frame: Frame, step: int, values: Floats, hard_fractions: list[Floats]
    ) -> tuple[float, Floats]:
        if not self._has_started:
            self._bias.start_run(self._get_engine_settings())
            self._has_started = True
        energy, gradient = self._bias.energy(values, step)
        if not (np.shape(gradient) == values.shape and np.isfinite([energy, *gradient]).all()):
            raise UserError(
                f"at step {step}, Bias.energy returned energy {energy} and derivatives {gradient}",
                "Return finite numbers, with one derivative for each variable.",
            )
        self._monitor.record_step(frame, step, values, energy, hard_fractions)
        return energy, gradient
