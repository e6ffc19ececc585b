"""Validation and conversion of the parameters, inputs and labels of `Classifier`.

Some messages contain phrases that scikit-learn's estimator checks require.
"""

import warnings
import zlib
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nn_class.activations import Activation
from nn_class.arrays import Booleans, Floats, Integers, Labels
from nn_class.classifier.estimator import DataConversionWarning, resolve_sklearn_class
from nn_class.errors import UserError
from nn_class.parallel import SERIAL, Communicator
from nn_class.validation import MAX_WEIGHT_DECAY, validate_integer, validate_layer_sizes
lazy from nn_class.parallel.mpi import MpiCommunicator

type LabelsLike = ArrayLike | Sequence[object]
type RandomStateLike = int | np.random.Generator | np.random.RandomState | None

_ROWS_PER_CHECKSUM_BLOCK = 4096
_MIN_ROWS_PER_FLOAT_LABEL = 5  # non-integer labels with fewer repeats indicate a continuous y


class UserTypeError(UserError, TypeError):
    """An argument has an unsupported type."""


def validate_hidden_sizes(hidden_nodes: Any) -> tuple[int, ...]:
    """Return the size of each hidden layer. A scalar `hidden_nodes` means one layer."""
    sizes = hidden_nodes if np.iterable(hidden_nodes) else [hidden_nodes]
    return tuple(validate_integer("hidden_nodes", size, 1) for size in sizes)


def validate_weight_decay(weight_decay: Any) -> float | None:
    """Return `weight_decay` as a float, or None if training must select it."""
    if weight_decay is None or (isinstance(weight_decay, str) and weight_decay == "auto"):
        return None
    if not (isinstance(weight_decay, Real) and 0 <= float(weight_decay) <= MAX_WEIGHT_DECAY):
        bounds = f"from 0 to {MAX_WEIGHT_DECAY:g}"
        raise UserError(f"weight_decay must be 'auto' or {bounds}, got {weight_decay!r}")
    return float(weight_decay)


def resolve_seed(random_state: Any) -> int:
    """Return `random_state` if it is a seed. Draw a seed if it is a generator or None."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(1, 2**31 - 1))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(1, 2**31 - 1))
    return validate_integer("random_state", random_state, 0)


def resolve_output_activation(activation: Any, labels: Booleans) -> Activation:
    """Return `activation`, or for "auto" the one that suits `labels` (row_count, output_count)."""
    if not isinstance(activation, str) or activation not in ("auto", "softmax", "sigmoid"):
        raise UserError(
            f"activation must be 'auto', 'softmax' or 'sigmoid', got {activation!r}",
            "It applies to the outputs; hidden nodes are sigmoid.",
        )
    label_counts = labels.sum(axis=1)
    is_one_hot, row = (label_counts == 1).all(), np.argmax(label_counts != 1)
    if activation == "softmax" and not is_one_hot:
        raise UserError(
            f"y[{row}] has {label_counts[row]} labels equal to 1, but softmax requires exactly one",
            "Give each row exactly one class, or use activation='sigmoid'.",
        )
    return Activation.SOFTMAX if is_one_hot and activation != "sigmoid" else Activation.SIGMOID


def make_communicator(comm: Any) -> Communicator:
    """Wrap the mpi4py communicator `comm`, or return the serial communicator for None."""
    if comm is None:
        return SERIAL
    if not hasattr(comm, "allgather") or not comm or comm.Is_inter():
        raise UserError(f"comm must be None or an mpi4py intracommunicator, got {comm!r}")
    return MpiCommunicator(comm)


def check_ranks_agree(
    comm: Communicator, inputs: Floats, labels: Booleans, **settings: object
) -> None:
    """Raise on every rank of `comm` if `inputs`, `labels` or `settings` differ between ranks."""
    if comm.size == 1:
        return
    checksums = {"X": _compute_checksum(inputs, float), "y": _compute_checksum(labels, bool)}
    root_values, *other_values = comm.allgather(checksums | settings)
    for rank, values in enumerate(other_values, 1):
        if names := [name for name in root_values if values[name] != root_values[name]]:
            raise UserError(
                f"ranks 0 and {rank} differ in {' and '.join(names)}",
                "Pass the same complete arrays and settings on every rank; fit partitions them.",
            )


def _compute_checksum(table: Floats | Booleans, dtype: type) -> tuple[object, ...]:
    """Return the shape and CRC-32 of `table` as `dtype`, independent of its memory layout."""
    checksum = 0
    for start in range(0, len(table), _ROWS_PER_CHECKSUM_BLOCK):
        block = table[start : start + _ROWS_PER_CHECKSUM_BLOCK]
        checksum = zlib.crc32(np.ascontiguousarray(block, dtype).data, checksum)
    return table.shape, checksum


def validate_inputs(x: Any) -> Floats:
    """Return `x` as finite floats (row_count, input_count), without copying float arrays."""
    _reject_sparse_or_masked(x, "X")
    try:
        inputs = np.asarray(x)
        if inputs.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        if inputs.dtype.char not in "fd":
            inputs = inputs.astype(np.float64)
    except (TypeError, ValueError) as error:
        error_class = UserTypeError if isinstance(error, TypeError) else UserError
        raise error_class(
            f"X must be a matrix of real numbers ({error})",
            "Give every row the same number of inputs, with no text and no missing value.",
        ) from None
    if inputs.ndim != 2:
        raise UserError(
            f"X must have shape (row_count, input_count), got {inputs.shape}",
            "Reshape your data: X.reshape(1, -1) is one row, and X.reshape(-1, 1) one input.",
        )
    if not inputs.shape[1]:
        message = f"X has 0 feature(s) (shape={inputs.shape}) while a minimum of 1 is required."
        raise UserError(message)
    if not np.isfinite(inputs).all():
        row, column = np.argwhere(~np.isfinite(inputs))[0]
        raise UserError(
            f"X[{row}, {column}] is {inputs[row, column]}, but X must not contain NaN or infinity",
            "Remove the row, or fix the code that computed it.",
        )
    return inputs


def get_feature_names(x: Any) -> Labels | None:
    """Return the column names of `x` if it is a data frame and they are all strings."""
    names = list(getattr(x, "columns", ()))
    is_text = names and all(isinstance(name, str) for name in names)
    return np.array(names, object) if is_text else None


def check_feature_names(x: Any, fitted_names: Labels) -> None:
    """Raise if `x` has column names that differ from `fitted_names`, in content or order."""
    input_names = get_feature_names(x)
    if input_names is None or input_names.tolist() == fitted_names.tolist():
        return
    differences = {
        "unseen at fit time": set(input_names) - set(fitted_names),
        "seen at fit time, yet now missing": set(fitted_names) - set(input_names),
    }
    lines = [
        f"Feature names {heading}:\n" + "".join(f"- {name}\n" for name in sorted(names)[:5])
        for heading, names in differences.items()
        if names
    ]
    raise UserError(
        "The feature names should match those that were passed during fit.\n"
        + ("".join(lines) or "Feature names must be in the same order as they were in fit.\n")
        + "  Pass X[classifier.feature_names_in_]."
    )


def validate_labels(y: Any, row_count: int, keep_column: bool = False) -> Labels:
    """Return `y` as labels (`row_count`,) or as a boolean matrix (`row_count`, output_count).

    A single column is flattened, unless it holds only 0 and 1 and `keep_column` is set.
    """
    if y is None:
        raise UserError("Classifier requires y to be passed, but the target y is None")
    _reject_sparse_or_masked(y, "y")
    labels = _convert_label_sequence(y) if isinstance(y, (list, tuple)) else np.asarray(y)
    if labels.ndim not in (1, 2) or len(labels) != row_count:
        raise UserError(
            f"y has shape {labels.shape}, but X has {row_count} rows",
            "Give a label for each row, or a row of 0 and 1 with a column for each class.",
        )
    if labels.dtype.kind in "TV":  # variable-width strings and structured arrays
        labels = labels.astype(object)
    if labels.ndim == 1:
        return labels
    is_one = _compare_labels(labels, 1)
    is_binary = is_one | _compare_labels(labels, 0)
    if labels.shape[1] == 1 and not (keep_column and is_binary.all()):
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warnings.warn(message, resolve_sklearn_class(DataConversionWarning), stacklevel=3)
        return labels[:, 0]
    if not is_binary.all():
        row, column = np.argwhere(~is_binary)[0]
        raise UserError(
            f"y[{row}, {column}] is {labels[row, column]}, but a label matrix must contain 0 or 1",
            "Give a column of 0 and 1 for each class, or one label for each row.",
        )
    return is_one


def find_classes(labels: Labels) -> tuple[Labels, Integers]:
    """Return the sorted distinct `labels`, and the index of each row's label among them."""
    if labels.dtype != object:
        classes, indices = np.unique(labels, return_inverse=True)
    else:
        try:
            unique_labels = dict.fromkeys(labels.tolist())
        except TypeError as error:
            raise UserTypeError(f"Unknown label type ({error})", "Use tuples or text.") from None
        try:
            sorted_labels = sorted(unique_labels)
        except TypeError:  # mixed types or enumerations; repr is independent of the row order
            sorted_labels = sorted(unique_labels, key=repr)
        classes = np.fromiter(sorted_labels, object)
        index_by_label = {label: index for index, label in enumerate(sorted_labels)}
        indices = np.fromiter(map(index_by_label.__getitem__, labels.tolist()), np.intp)
    non_integer_count = sum(_is_float(label) and not label.is_integer() for label in classes)
    if non_integer_count > 2 and len(classes) * _MIN_ROWS_PER_FLOAT_LABEL > len(labels):
        raise UserError(
            f"Unknown label type: y is continuous ({len(classes)} values in {len(labels)} rows)",
            "Bin the values into classes first.",
        )
    for index, label in enumerate(classes):
        if _is_missing(label):
            message = f"y[{np.argmax(indices == index)}] is {label}, which is not a valid label"
            raise UserError(message, "Give the row a label, or remove it.")
    return classes, indices


def encode_labels(labels: Labels, layer_sizes: tuple[int, ...]) -> tuple[Labels, Booleans]:
    """Return the classes of `labels`, and the label matrix (row_count, output_count).

    `layer_sizes` lists the input and hidden layers, to check the network size before allocating.
    """
    if not len(labels):
        raise UserError("X has no rows", "Give rows of at least two classes.")
    if labels.ndim == 2:
        validate_layer_sizes((*layer_sizes, labels.shape[1]))
        return np.arange(max(labels.shape[1], 2)), labels
    classes, indices = find_classes(labels)
    if len(classes) == 1:
        raise UserError(f"y has only one class, {classes[0]}", "Give rows of at least two classes.")
    validate_layer_sizes((*layer_sizes, len(classes)))
    return classes, encode_one_hot(indices, len(classes))


def encode_one_hot(indices: Integers, class_count: int) -> Booleans:
    """Return the one-hot matrix (row_count, `class_count`) of the class `indices` (row_count,)."""
    return np.asarray(indices[:, None] == np.arange(class_count))


def validate_classes(classes: Any, class_count: int) -> Labels:
    """Return `classes` as an array of `class_count` distinct labels."""
    items = list(classes) if np.iterable(classes) and not isinstance(classes, str | set) else []
    labels = _convert_label_sequence(items)
    if labels.ndim != 1:
        labels = np.fromiter(items, object)
    if len(labels) != class_count or len(set(labels.tolist())) != class_count:
        raise UserError(
            f"classes is {classes!r}, but the network has {class_count} classes",
            "Give a list of distinct labels, in the order of the outputs.",
        )
    return labels


def _convert_label_sequence(y: Sequence[Any]) -> Labels:
    """Convert `y` to an array, without NumPy's coercion of mixed types to strings."""
    types = set(map(type, y))
    is_scalar = all(
        cls in (bool, int, float, str, bytes) or issubclass(cls, np.generic) for cls in types
    )
    if is_scalar and len({(issubclass(cls, str), issubclass(cls, bytes)) for cls in types}) <= 1:
        return np.asarray(y)
    if types <= {list, tuple, np.ndarray} and len(set(map(len, y))) == 1:
        matrix = np.array(y, object)
        if types != {tuple} or (_compare_labels(matrix, 0) | _compare_labels(matrix, 1)).all():
            return matrix
    return np.fromiter(y, object)


def _compare_labels(labels: Labels, value: int) -> Booleans:
    try:
        return np.asarray(labels == value)
    except TypeError, ValueError:  # pandas.NA has no truth value
        is_equal = [isinstance(x, (Real, np.bool_)) and bool(x == value) for x in labels.flat]
        return np.reshape(is_equal, labels.shape)


def _is_float(label: object) -> bool:
    return isinstance(label, (float, np.floating))


def _is_missing(label: Any) -> bool:
    try:
        is_infinite = _is_float(label) and abs(label) == np.inf
        return label is None or is_infinite or bool(label != label)
    except TypeError:  # pandas.NA
        return True


def _reject_sparse_or_masked(array: Any, name: str) -> None:
    """Raise for the array types that `numpy.asarray` would silently convert incorrectly."""
    if type(array) is np.ndarray:
        return
    if type(array).__module__.startswith("scipy.sparse"):
        raise UserTypeError(f"{name} is a sparse matrix", f"Pass {name}.toarray().")
    if np.ma.isMaskedArray(array) and np.ma.is_masked(array):
        raise UserError(f"{name} has masked values", "Impute them, or remove their rows.")
