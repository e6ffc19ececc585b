"""The same network in nn-class, JAX, PyTorch and scikit-learn, for `benchmarks.network`.

Command-line arguments:
    gradients LIBRARY CASES: Print the seconds per loss and gradient evaluation.
    fit LIBRARY TABLE OUTPUT CONFIG: Read the table, train, and save the weights.

The baselines use the same float32 tanh network, standardised inputs and weight decay as nn-class.
Imports are lazy, so that each process loads only the library that it measures.
"""

import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy import torch
lazy from jax.example_libraries.optimizers import adam
lazy from sklearn.neural_network import MLPClassifier
lazy from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

lazy from nn_class.activations import Activation
lazy from nn_class.parallel import SERIAL
lazy from nn_class.training.dataset import TrainingSet
lazy from nn_class.training.fit import create_network
lazy from nn_class.training.objective import Objective
lazy from nn_class.training.parametrisation import Parametrisation

type Array = Any
# Weights of shape (input_count, output_count) and biases of shape (output_count,) for each layer.
type Layers = list[tuple[Array, Array]]


class TrainingConfig(NamedTuple):
    """Hyperparameters for `step_count` steps of Adam, or of L-BFGS if `batch_size` is 0."""

    layer_sizes: tuple[int, ...]
    is_softmax: bool
    weight_decay: float
    batch_size: int
    learning_rate: float
    step_count: int


def _initialize_layers(layer_sizes: tuple[int, ...]) -> Layers:
    rng = np.random.default_rng(0)
    return [
        (
            rng.uniform(-1, 1, shape).astype("f4") * (6 / sum(shape)) ** 0.5,
            np.zeros(shape[1], "f4"),
        )
        for shape in pairwise(layer_sizes)
    ]


def _compute_logits(layers: Layers, inputs: Array, tanh: Callable[[Array], Array]) -> Array:
    for weights, biases in layers[:-1]:
        inputs = tanh(inputs @ weights + biases)
    return inputs @ layers[-1][0] + layers[-1][1]


def _measure_min_time(call: Callable[[], object]) -> float:
    """Return the minimum seconds per `call`, over at least 0.4 s and two calls after a warm-up."""
    call()
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.4:
        start_time = time.perf_counter()
        call()
        times.append(time.perf_counter() - start_time)
    return min(times)


def _get_chunk_sizes(row_count: int) -> list[int]:
    """Return the chunk sizes to try: all `row_count` rows, and sizes that fit the CPU caches."""
    return [
        row_count,
        *(chunk_size for chunk_size in (1000, 10_000) if row_count % chunk_size == 0),
    ]


def _time_nn_class_gradient(
    layer_sizes: tuple[int, ...], is_softmax: bool, inputs: Array, labels: Array
) -> float:

    training_set = TrainingSet.from_arrays(inputs, labels, SERIAL)
    template = create_network(training_set, layer_sizes[1:-1], Activation(is_softmax))
    weights = Parametrisation(training_set.input_statistics, template).make_random_weights(0)
    return _measure_min_time(partial(Objective(training_set, template, SERIAL), weights))


def _compute_jax_loss(
    layers: Layers, inputs: Array, labels: Array, is_softmax: bool = True
) -> Array:

    logits = _compute_logits(layers, inputs, jax.numpy.tanh)
    if is_softmax:
        return -(labels * jax.nn.log_softmax(logits)).sum()
    return (jax.nn.softplus(logits) - labels * logits).sum()


def _time_jax_gradient(
    layer_sizes: tuple[int, ...], is_softmax: bool, inputs: Array, labels: Array
) -> float:

    @jax.jit
    def compute_gradient(layers: Layers, *chunks: Array) -> Any:
        def accumulate_chunk(sums: Any, chunk: Any) -> Any:
            chunk_result = jax.value_and_grad(_compute_jax_loss)(layers, *chunk, is_softmax)
            return jax.tree.map(jax.numpy.add, sums, chunk_result), None

        return jax.lax.scan(
            accumulate_chunk, (0.0, jax.tree.map(jax.numpy.zeros_like, layers)), chunks
        )[0]

    def time_chunk_size(chunk_size: int) -> float:
        chunks = [table.reshape(-1, chunk_size, table.shape[1]) for table in (inputs, labels)]
        arguments = jax.device_put([_initialize_layers(layer_sizes), *chunks])
        return _measure_min_time(lambda: jax.block_until_ready(compute_gradient(*arguments)))

    return min(map(time_chunk_size, _get_chunk_sizes(len(inputs))))


def _build_torch_model(layer_sizes: tuple[int, ...]) -> Any:

    torch.manual_seed(0)
    modules = [
        module
        for shape in pairwise(layer_sizes)
        for module in (torch.nn.Linear(*shape), torch.nn.Tanh())
    ]
    return torch.nn.Sequential(*modules[:-1])


def _time_torch_gradient(
    layer_sizes: tuple[int, ...], is_softmax: bool, inputs: Array, labels: Array
) -> float:

    model = _build_torch_model(layer_sizes)
    compute_loss = cross_entropy if is_softmax else binary_cross_entropy_with_logits
    tables = torch.from_numpy(inputs), torch.from_numpy(labels.argmax(1) if is_softmax else labels)

    def compute_gradient(chunk_size: int) -> None:
        model.zero_grad()
        for chunk, targets in zip(*(table.split(chunk_size) for table in tables), strict=True):
            compute_loss(model(chunk), targets, reduction="sum").backward()

    return min(
        _measure_min_time(partial(compute_gradient, chunk_size))
        for chunk_size in _get_chunk_sizes(len(inputs))
    )


def _time_sklearn_gradient(
    layer_sizes: tuple[int, ...], is_softmax: bool, inputs: Array, labels: Array
) -> float:

    times = []

    class TimedClassifier(MLPClassifier):
        def _loss_grad_lbfgs(self, *arguments: Any) -> Any:
            start_time = time.perf_counter()
            result = super()._loss_grad_lbfgs(*arguments)
            times.append(time.perf_counter() - start_time)
            return result

    model = TimedClassifier(
        layer_sizes[1:-1], "tanh", solver="lbfgs", max_iter=2 if len(inputs) > 2000 else 30
    )
    model.fit(inputs, labels.argmax(1) if is_softmax else labels)
    return min(times)


def _estimate_sgemm_time(
    layer_sizes: tuple[int, ...], is_softmax: bool, inputs: Array, labels: Array
) -> float:
    """Return a lower bound in seconds: the matrix products at the speed of a large sgemm."""
    matrix = np.ones((1536, 1536), "f4")
    seconds_per_multiplication = _measure_min_time(lambda: matrix @ matrix) / 1536**3
    weight_counts = [
        input_count * output_count for input_count, output_count in pairwise(layer_sizes)
    ]
    return (3 * sum(weight_counts) - weight_counts[0]) * len(inputs) * seconds_per_multiplication


def _make_batch_indices(row_count: int, config: TrainingConfig) -> Array:
    """Return row indices of shape (step_count, batch_size), reshuffled for each epoch."""
    rng, sample_count = np.random.default_rng(0), config.step_count * config.batch_size
    epochs = [rng.permutation(row_count).astype("i4") for _ in range(0, sample_count, row_count)]
    return np.concatenate(epochs)[:sample_count].reshape(-1, config.batch_size)


def _fit_sklearn(inputs: Array, labels: Array, config: TrainingConfig) -> Layers:

    layer_sizes, is_softmax, weight_decay, batch_size, learning_rate, step_count = config
    model = MLPClassifier(
        layer_sizes[1:-1], "tanh", alpha=weight_decay, max_iter=step_count, tol=0, random_state=0
    )
    if batch_size:
        model.set_params(batch_size=batch_size, learning_rate_init=learning_rate)
        model.set_params(
            alpha=weight_decay * batch_size / len(inputs),
            max_iter=-(-step_count * batch_size // len(inputs)),
        )
    else:
        model.set_params(solver="lbfgs")
    model.fit(inputs, labels.argmax(1) if is_softmax else labels)
    return list(zip(model.coefs_, model.intercepts_, strict=True))


def _fit_torch(inputs: Array, labels: Array, config: TrainingConfig) -> Layers:
    """Train with fused Adam and a learning rate that decays linearly to zero."""
    model, weight_decay = _build_torch_model(config.layer_sizes), config.weight_decay / len(inputs)
    compute_loss = cross_entropy if config.is_softmax else binary_cross_entropy_with_logits
    inputs, labels = map(
        torch.from_numpy, (inputs, labels.argmax(1) if config.is_softmax else labels)
    )
    optimizer = torch.optim.Adam(
        model.parameters(), config.learning_rate, weight_decay=weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, config.step_count)
    for row_indices in torch.from_numpy(_make_batch_indices(len(inputs), config)):
        optimizer.zero_grad()
        (
            compute_loss(model(inputs[row_indices]), labels[row_indices], reduction="sum")
            / config.batch_size
        ).backward()
        optimizer.step()
        schedule.step()
    return [(layer.weight.detach().numpy().T, layer.bias.detach().numpy()) for layer in model[::2]]


def _fit_jax(inputs: Array, labels: Array, config: TrainingConfig) -> Layers:
    """Train like `_fit_torch`, with the whole loop JIT-compiled."""
    layer_sizes, is_softmax, weight_decay, batch_size, learning_rate, step_count = config
    init_state, update_state, get_layers = adam(
        lambda step: learning_rate * (1 - step / step_count)
    )

    @jax.jit
    def run_training(layers: Layers, inputs: Array, labels: Array, batches: Array) -> Layers:
        def compute_loss(layers: Layers, row_indices: Array) -> Array:
            penalty = (
                weight_decay / (2 * len(inputs)) * sum((weights**2).sum() for weights, _ in layers)
            )
            return (
                _compute_jax_loss(layers, inputs[row_indices], labels[row_indices], is_softmax)
                / batch_size
                + penalty
            )

        def apply_step(index: Array, state: Any) -> Any:
            return update_state(
                index, jax.grad(compute_loss)(get_layers(state), batches[index]), state
            )

        return get_layers(jax.lax.fori_loop(0, step_count, apply_step, init_state(layers)))

    return jax.device_get(
        run_training(
            _initialize_layers(layer_sizes),
            inputs,
            labels,
            _make_batch_indices(len(inputs), config),
        )
    )


_GRADIENT_TIMERS = {
    "nn_class": _time_nn_class_gradient,
    "jax": _time_jax_gradient,
    "torch": _time_torch_gradient,
    "sklearn": _time_sklearn_gradient,
    "sgemm": _estimate_sgemm_time,
}
_FIT_FUNCTIONS = {"jax": _fit_jax, "torch": _fit_torch, "sklearn": _fit_sklearn}


def _print_gradient_times(library: str, cases_json: str) -> None:
    rng = np.random.default_rng(0)
    for layer_sizes, is_softmax, row_count in json.loads(cases_json):
        inputs = rng.standard_normal((row_count, layer_sizes[0]), "f4")
        scores = np.sin(inputs @ rng.standard_normal((layer_sizes[0], layer_sizes[-1]), "f4") / 3)
        labels = np.eye(layer_sizes[-1], dtype="f4")[scores.argmax(1)]
        print(_GRADIENT_TIMERS[library](tuple(layer_sizes), is_softmax, inputs, labels), flush=True)


def fit_baseline(
    library: str, rows: Array, output_path: str | os.PathLike[str], config: TrainingConfig
) -> None:
    """Train a baseline network, and save its standardisation and layers.

    Args:
        library: "jax", "torch" or "sklearn".
        rows: Inputs and one-hot labels, of shape (row_count, input_count + class_count).
        output_path: The .npz file to write.
        config: The hyperparameters.
    """
    inputs, labels = np.hsplit(rows, [config.layer_sizes[0]])
    subsample = inputs[:: 1 + len(inputs) // 100_000]  # limits float32 summation error
    mean, std = subsample.mean(axis=0), subsample.std(axis=0)
    layers = _FIT_FUNCTIONS[library]((inputs - mean) / std, labels, config)
    np.savez(output_path, mean, std, *(array for layer in layers for array in layer))


def _fit_table_file(library: str, table_path: str, output_path: str, config_json: str) -> None:
    fit_baseline(
        library, np.loadtxt(table_path, "f4"), output_path, TrainingConfig(*json.loads(config_json))
    )


def compute_saved_logits(path: os.PathLike[str], inputs: Array) -> Array:
    """Return the logits for `inputs` of the network that `fit_baseline` saved in `path`."""
    mean, std, *arrays = np.load(path).values()
    layers = list(zip(arrays[::2], arrays[1::2], strict=True))
    return _compute_logits(layers, (inputs - mean) / std, np.tanh)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # scikit-learn warns when it reaches max_iter
    {"gradients": _print_gradient_times, "fit": _fit_table_file}[sys.argv[1]](*sys.argv[2:])
