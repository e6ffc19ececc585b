"""`Classifier`: the command line's training and networks, with scikit-learn's interface."""

from __future__ import annotations  # inspect.signature must not evaluate `Intracomm`

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from nn_class.activations import Activation
from nn_class.arrays import Booleans, Floats, Integers, Labels
from nn_class.classifier import validation
from nn_class.classifier.estimator import Estimator, NotFittedError, resolve_sklearn_class
from nn_class.classifier.validation import LabelsLike, RandomStateLike
from nn_class.errors import StrPath, UserError
from nn_class.formats import sidecar as sidecars
from nn_class.formats.names import validate_renaming
from nn_class.formats.sidecar import Sidecar, UnresolvedLabel
from nn_class.formats.weights import WEIGHTS_FORMATS, read_weights
from nn_class.network import Network
from nn_class.training import logger
from nn_class.training.dataset import TrainingSet
from nn_class.training.fit import (
    DEFAULT_HIDDEN_NODES,
    TrainingConfig,
    create_network,
    train_network,
)
from nn_class.validation import validate_integer

if TYPE_CHECKING:  # help() would resolve a lazy import, which initialises MPI
    from mpi4py.MPI import Intracomm


class Classifier(Estimator):
    """A small neural network that classifies rows of descriptors, which need no scaling.

    Args:
        hidden_nodes: Number of nodes in each hidden layer.
        activation: Output activation. "auto" is softmax, unless a row has no class or several.
        iterations: Maximum number of iterations. Training stops earlier when it has converged.
        optimizer_max: Number of L-BFGS steps in each iteration.
        weight_decay: d in the penalty d / (2 row_count) * sum(w^2), or "auto" to select it.
        random_state: Seed, like the input file's ran_seed. None draws a random seed.
        comm: An mpi4py communicator, whose ranks all call `fit` with the same arrays.
        verbose: Whether `fit` prints its progress.

    Attributes:
        classes_: Label of each column of `predict_proba`, shape (class_count,).
        n_features_in_, feature_names_in_: Number of inputs, and their names in a data frame.
        n_iter_, loss_, weight_decay_: L-BFGS step count, mean cross-entropy and decay of the fit.
        estimated_error_: Error rate of `predict` on validation rows, or None without validation.

    Example:
        >>> classifier = Classifier(iterations=2).fit([[0], [1], [8], [9]], ["a", "a", "b", "b"])
        >>> classifier.predict([[0.5], [8.5]]).tolist()
        ['a', 'b']
    """

    classes_: Labels
    n_features_in_: int
    feature_names_in_: Labels
    n_iter_: int
    loss_: float
    weight_decay_: float
    estimated_error_: float | None
    verbose: bool = False  # default for stored pickles that lack the attribute
    _descriptors: dict[str, Any] | None = None  # descriptor settings from a loaded sidecar

    def __init__(
        self,
        hidden_nodes: Sequence[int] | int = DEFAULT_HIDDEN_NODES,
        *,
        activation: Literal["auto", "softmax", "sigmoid"] = "auto",
        iterations: int = TrainingConfig.max_iterations,
        optimizer_max: int = TrainingConfig.steps_per_iteration,
        weight_decay: float | Literal["auto"] = "auto",
        random_state: RandomStateLike = TrainingConfig.seed,
        comm: Intracomm | None = None,
        verbose: bool = False,
    ) -> None:
        self.hidden_nodes, self.activation = hidden_nodes, activation
        self.iterations, self.optimizer_max = iterations, optimizer_max
        self.weight_decay, self.random_state = weight_decay, random_state
        self.comm, self.verbose = comm, verbose

    def fit(self, X: ArrayLike, y: LabelsLike) -> Self:
        """Train a new network.

        Args:
            X: Inputs, shape (row_count, input_count).
            y: Labels, shape (row_count,), or a 0/1 matrix, shape (row_count, class_count).

        Returns:
            This classifier.

        Raises:
            UserError: If `X`, `y` or a parameter is invalid, or differs between ranks.
        """
        comm = validation.make_communicator(self.comm)
        with comm.synchronize_errors():
            hidden_sizes = validation.validate_hidden_sizes(self.hidden_nodes)
            config = TrainingConfig(
                validate_integer("iterations", self.iterations, 1),
                validate_integer("optimizer_max", self.optimizer_max, 1),
                validation.validate_weight_decay(self.weight_decay),
                validation.resolve_seed(self.random_state),
            )
            inputs = validation.validate_inputs(X)
            labels = validation.validate_labels(y, len(inputs), self.activation == "sigmoid")
            classes, targets = validation.encode_labels(labels, (inputs.shape[1], *hidden_sizes))
            activation = validation.resolve_output_activation(self.activation, targets)
        if not isinstance(self.random_state, (int, np.integer)):
            config = replace(config, seed=comm.broadcast(config.seed))
        class_text = sidecars.format_sidecar(Sidecar(classes), "")
        settings = (hidden_sizes, activation, config)
        validation.check_ranks_agree(comm, inputs, targets, classes=class_text, settings=settings)
        dataset = TrainingSet.from_arrays(inputs, targets.astype(np.float32), comm)
        if outlier_count := len(dataset.outlier_rows):
            indices = dataset.outlier_rows[: logger.MAX_LISTED_OUTLIERS].tolist()
            message = logger.format_outlier_warning(outlier_count, "row", indices)
            warnings.warn(f"X, counted from 0: {message}", stacklevel=2)
        callback = None
        if self.verbose and comm.is_root:
            callback = logger.TrainingLogger(partial(print, flush=True), use_argmax_error=True)
        network = create_network(dataset, hidden_sizes, activation)
        result = train_network(dataset, network, config, comm, callback)
        if callback:
            callback.log_summary(result)
        is_matrix = labels.ndim == 2 and labels.shape[1] > 1
        self._set_network(result.network, classes, validation.get_feature_names(X), is_matrix)
        self._descriptors, self.weight_decay_ = None, result.weight_decay
        self.n_iter_, self.loss_ = result.step_count, float(result.cost)
        estimate = result.validation
        self.estimated_error_ = None if estimate is None else estimate.score.argmax_error
        if warning := logger.format_baseline_warning(result):
            warnings.warn(warning, stacklevel=2)
        return self

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Compute the probability of each class.

        Args:
            X: Inputs, shape (row_count, input_count).

        Returns:
            Shape (row_count, class_count). Only softmax outputs sum to 1.

        Raises:
            UserError: If the classifier is not fitted, or `X` is invalid.
        """
        inputs = self._validate_inputs(X)
        return self._by_class.predict_proba(inputs)

    def predict(self, X: ArrayLike) -> Labels:
        """Predict the class of each row.

        Args:
            X: Inputs, shape (row_count, input_count).

        Returns:
            The most probable labels, shape (row_count,), or a 0/1 matrix if `fit` was given one.

        Raises:
            UserError: If the classifier is not fitted, or `X` is invalid.
        """
        inputs = self._validate_inputs(X)
        if self._as_matrix:
            return self._predict_matrix(inputs).astype(int)
        return np.take(self.classes_, self._predict_indices(inputs))

    def score(self, X: ArrayLike, y: LabelsLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`.

        Args:
            X, y: Inputs and true labels, as in `fit`.
            sample_weight: Weight of each row, shape (row_count,).

        Returns:
            The weighted fraction of correctly predicted rows.

        Raises:
            UserError: If the classifier is not fitted, or `X` or `y` is invalid.
        """
        inputs = self._validate_inputs(X)
        output_count = self._network.n_outputs
        labels = validation.validate_labels(y, len(inputs), keep_column=output_count == 1)
        if not len(inputs):
            raise UserError("X must have at least one row, got 0")
        if labels.ndim == 1:
            classes, indices = validation.find_classes(labels)
            is_correct = self._find_class_indices(classes)[indices] == self._predict_indices(inputs)
        elif labels.shape[1] == output_count:
            is_correct = (self._predict_matrix(inputs) == labels).all(axis=1)
        else:
            raise UserError(
                f"y has {labels.shape[1]} columns, but the network has {output_count} outputs",
                "Pass a column for each output, or one label for each row.",
            )
        weights = None if sample_weight is None else np.asarray(sample_weight, float)
        return float(np.average(is_correct, weights=weights))

    def input_gradients(self, X: ArrayLike) -> Floats:
        """Differentiate `predict_proba` with respect to the inputs.

        Args:
            X: Inputs, shape (row_count, input_count).

        Returns:
            Derivatives per unit of `X`, shape (row_count, class_count, input_count).

        Raises:
            UserError: If the classifier is not fitted, or `X` is invalid.
        """
        inputs = self._validate_inputs(X)
        return self._by_class.compute_input_gradients(inputs)

    def save(self, path: StrPath, weights_format: Literal["cpp", "manual"] = "cpp") -> None:
        """Write a weights file and its sidecar.

        Args:
            path: Path of the weights file.
            weights_format: "cpp", or "manual" for the layout without an activation line.

        Raises:
            UserError: If the classifier is not fitted, or a file cannot be written.
        """
        if weights_format not in WEIGHTS_FORMATS:
            raise UserError(f"weights_format must be 'cpp' or 'manual', got {weights_format!r}")
        network, sidecar = self._get_network_and_sidecar()
        sidecars.save_network(path, network, sidecar, manual_layout=weights_format == "manual")

    @classmethod
    def load(cls, path: StrPath, classes: LabelsLike | None = None) -> Self:
        """Read a weights file and its sidecar.

        Args:
            path: Path of the weights file, in either layout.
            classes: Label of each output. The default is the sidecar's labels, or 0, 1, 2, ...

        Returns:
            A fitted classifier.

        Raises:
            UserError: If a file is invalid, or `classes` is required or contradicts the sidecar.
        """
        network = read_weights(path)
        class_count = max(network.n_outputs, 2)
        warn = partial(warnings.warn, stacklevel=3) if classes is None else lambda _: None
        sidecar = sidecars.find_sidecar(path, warn, network)
        labels = np.arange(class_count) if sidecar.labels is None else sidecar.labels
        if len(labels) == 1:
            labels = np.array([f"not {labels[0]}", labels[0]])
        if classes is not None:
            recorded_sidecar, labels = (
                Sidecar(labels),
                validation.validate_classes(classes, class_count),
            )
            validate_renaming(recorded_sidecar, Sidecar(labels).class_names, path)
        if any(isinstance(label, UnresolvedLabel) for label in labels):
            texts = (x.text if isinstance(x, UnresolvedLabel) else repr(x) for x in labels)
            raise UserError(
                "the labels are Python objects that a sidecar cannot restore",
                f"Pass them in this order: Classifier.load(path, classes=[{', '.join(texts)}])",
                sidecars.get_sidecar_path(path),
            )
        is_sigmoid = network.activation is Activation.SIGMOID
        classifier = cls(network.sizes[1:-1], activation="sigmoid" if is_sigmoid else "softmax")
        names = None if sidecar.inputs is None else np.array(sidecar.inputs, object)
        classifier._set_network(network, labels, names, sidecar.as_matrix and classes is None)
        classifier._descriptors = sidecar.descriptors
        return classifier

    def _get_network_and_sidecar(self) -> tuple[Network, Sidecar]:
        self._check_fitted()
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        sidecar = Sidecar(np.asarray(self.classes_), names, self._descriptors, self._as_matrix)
        return self._network, sidecar

    def _set_network(
        self, network: Network, classes: Labels, input_names: Labels | None, is_matrix: bool
    ) -> None:
        # Stored pickles contain these attribute names. `_by_class` has an output for each class.
        self._network, self._as_matrix = network, is_matrix
        self._by_class = network if network.n_outputs > 1 else _add_complement_output(network)
        self.classes_, self.n_features_in_ = classes, network.n_inputs
        vars(self).pop("feature_names_in_", None)
        if input_names is not None:
            self.feature_names_in_ = input_names

    def _check_fitted(self) -> None:
        if not hasattr(self, "_network"):
            message = "this Classifier is not fitted yet: call fit, or use Classifier.load"
            raise resolve_sklearn_class(NotFittedError)(message)

    def _validate_inputs(self, X: ArrayLike) -> Floats:
        self._check_fitted()
        if hasattr(self, "feature_names_in_"):
            validation.check_feature_names(X, self.feature_names_in_)
        inputs = validation.validate_inputs(X)
        if inputs.shape[1] != self.n_features_in_:
            raise UserError(
                f"X has {inputs.shape[1]} features, but Classifier is expecting "
                f"{self.n_features_in_} features as input",
                "Pass only the descriptors, without label or index columns.",
            )
        return inputs

    def _predict_matrix(self, inputs: Floats) -> Booleans:
        """Mark the largest softmax output of each row, or its sigmoid outputs above 0.5."""
        if self._network.activation is Activation.SIGMOID:
            return self._network.compute_logits(inputs) > 0
        return validation.encode_one_hot(self._predict_indices(inputs), self._network.n_outputs)

    def _predict_indices(self, inputs: Floats) -> Integers:
        """Return the argmax of the logits, since several probabilities may round to 1."""
        return np.asarray(self._by_class.compute_logits(inputs).argmax(axis=1))

    def _find_class_indices(self, labels: Labels) -> Labels:
        """Return the index of each of `labels` in `classes_`, or -1."""
        classes = np.asarray(self.classes_)
        if labels.dtype.kind == classes.dtype.kind == "M":  # datetimes may differ in their unit
            classes = classes.astype(labels.dtype)
        index_by_label = {label: index for index, label in enumerate(classes)}
        indices = np.array([index_by_label.get(label, -1) for label in labels])
        if (indices < 0).all() and isinstance(labels[0], str) != isinstance(classes[0], str):
            raise UserError(
                f"y has labels like {labels.tolist()[0]!r}, but the classes are {classes.tolist()}",
                "Use the same labels. Classifier.load(path, classes=[...]) names a file's outputs.",
            )
        return indices


def _add_complement_output(network: Network) -> Network:
    """Convert a `network` with one output p to one with outputs (1 - p, p), at full precision."""
    *hidden_layers, output_layer = network.layers
    signs = np.array([-1.0, 1.0])
    return replace(
        network,
        layers=(*hidden_layers, output_layer * signs),
        translation=np.append(network.translation[:-1], network.translation[-1] * signs),
        stretch=np.append(network.stretch, network.stretch[-1]),
    )
