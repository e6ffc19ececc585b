"""The training form of a network, and its exact conversion to and from the saved form.

Training uses whitened inputs and tanh units, on which L-BFGS needs fewer steps. Since
sigmoid(a) = (1 + tanh(a / 2)) / 2, both fold back into the weights of a sigmoid network.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nn_class.activations import Activation
from nn_class.arrays import Booleans, Floats
from nn_class.network import Network
from nn_class.training.backpropagation import split_layers
from nn_class.validation import count_weights

_OUTPUT_PENALTY_FACTOR = 0.2  # a full penalty on the last layer gives underconfident outputs
_VARIANCE_OFFSET = 0.05  # bounds the penalty, so that a small difference of columns can be learnt
_NOISE_VARIANCE = 1e-9  # a smaller variance results from rounding the inputs to seven digits
_LOW_AXES_VARIANCE = _VARIANCE_OFFSET / 4  # shared by the low-variance axes at initialisation
_INPUT_GAIN, _MAX_INITIAL_STD = 4, 2  # set the spread of the first layer's initial pre-activations
_MIN_PROBABILITY = 1e-9  # keeps the logit of an empty class finite


@dataclass(frozen=True)
class InputStatistics:
    """Statistics of the training inputs. The last three attributes omit constant columns.

    Attributes:
        mean, value_range, is_varying: (inputs,). The range is max - min, or 1 if constant.
        scaled_std: The standard deviation divided by `value_range`.
        variances, axes: Eigenvalues and eigenvectors of the correlation matrix; None for identity.
    """

    mean: Floats
    value_range: Floats
    is_varying: Booleans
    scaled_std: Floats
    variances: Floats
    axes: Floats | None

    @cached_property
    def axis_scales(self) -> Floats:
        """The whitening factor of each principal axis; 0 if the axis holds only rounding noise."""
        variances = self.variances
        return (variances > _NOISE_VARIANCE) / np.sqrt(np.maximum(variances, _NOISE_VARIANCE))

    @cached_property
    def whitening_matrix(self) -> Floats:
        return self.whiten_inputs(np.eye(len(self.variances)))

    def whiten_inputs(self, inputs: Floats) -> Floats:
        """Whiten `inputs` = (x - mean) / value_range, with shape (varying inputs, rows)."""
        return self._rotate_to_axes(inputs / self.scaled_std[:, None]) * self.axis_scales[:, None]

    def unwhiten_weights(self, weights: Floats) -> Floats:
        """Convert `weights` (varying inputs, nodes) for whitened inputs to weights for x - mean."""
        weights = weights * self.axis_scales[:, None]
        weights = weights if self.axes is None else self.axes @ weights
        return weights / (self.scaled_std * self.value_range[self.is_varying])[:, None]

    def whiten_weights(self, weights: Floats) -> Floats:
        """Apply the inverse of `unwhiten_weights` to `weights`."""
        weights = weights * (self.scaled_std * self.value_range[self.is_varying])[:, None]
        return self._rotate_to_axes(weights) * (self.variances * self.axis_scales)[:, None]

    def _rotate_to_axes(self, vectors: Floats) -> Floats:
        return vectors if self.axes is None else self.axes.T @ vectors


@dataclass(frozen=True)
class Parametrisation:
    """Flat training weights for networks with the layer sizes and scaling of `template`.

    The template's weights for constant inputs are kept, since the data do not determine them.
    """

    input_statistics: InputStatistics
    template: Network

    def make_random_weights(self, seed: int) -> Floats:
        """Draw Glorot-uniform weights (Glorot and Bengio) with zero biases from `seed`.

        The first hidden layer gets random biases, and larger weights if there are few inputs:
        nearly linear units are slow to learn a curved boundary.
        """
        rng = np.random.default_rng(seed)
        weights, layers = self._make_zero_weights()
        for layer in layers:
            fan_out, fan_in = layer[:, 1:].shape
            bound = np.sqrt(6 / (fan_in + fan_out))
            if layer is layers[0] and layer is not layers[-1]:
                preactivation_std = np.clip(_INPUT_GAIN / np.sqrt(fan_in), 1, _MAX_INITIAL_STD)
                bound = preactivation_std * np.sqrt(3 / (1 + fan_in))
                layer[:, 0] = rng.uniform(-preactivation_std, preactivation_std, fan_out)
            layer[:, 1:] = rng.uniform(-bound, bound, (fan_out, fan_in))
        # Low-variance axes are mostly noise, so together they get less weight than one other axis.
        variances = self.input_statistics.variances
        min_variance = _LOW_AXES_VARIANCE / max(1, int((variances < _VARIANCE_OFFSET).sum()))
        scales = np.sqrt((variances + min_variance) / (variances + _VARIANCE_OFFSET))
        layers[0][:, 1:][:, self.input_statistics.is_varying] *= scales
        return weights

    def make_baseline_weights(self, frequencies: Floats) -> Floats:
        """Return weights that predict the class `frequencies` (outputs,) for any input."""
        weights, layers = self._make_zero_weights()
        outputs = np.clip(frequencies, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        is_softmax = self.template.activation is Activation.SOFTMAX
        layers[-1][:, 0] = np.log(outputs if is_softmax else outputs / (1 - outputs))
        return weights

    def compute_penalty_factors(self) -> Floats:
        """Return f in the penalty sum(f w^2), defined for standardised inputs; 0 for biases."""
        statistics, (factors, layers) = self.input_statistics, self._make_zero_weights()
        layers[0][:, 1:][:, statistics.is_varying] = 1 / (statistics.variances + _VARIANCE_OFFSET)
        for layer in layers[1:]:
            layer[:, 1:] = _OUTPUT_PENALTY_FACTOR if layer is layers[-1] else 1
        return factors

    def to_network(self, weights: Floats, iterations: int) -> Network:
        """Convert training `weights` to a sigmoid network with the count `iterations`."""
        template, statistics = self.template, self.input_statistics
        is_varying, n_inputs = statistics.is_varying, template.n_inputs
        layers = [layer.T.copy() for layer in split_layers(weights, template.sizes)]
        input_weights = layers[0][1:]
        input_weights[is_varying] = statistics.unwhiten_weights(input_weights[is_varying])
        input_weights[is_varying] /= template.stretch[:n_inputs][is_varying, None]
        for layer in layers[1:]:  # tanh = 2 sigmoid - 1
            layer[0] -= layer[1:].sum(axis=0)
            layer[1:] *= 2
        for layer in layers[:-1]:
            layer *= 2
        layers[-1][0] -= template.translation[n_inputs:]
        layers[-1] *= template.stretch[n_inputs:]
        input_weights[~is_varying] = template.layers[0][1:][~is_varying]
        layers[0][0] -= template.scale_inputs(statistics.mean) @ input_weights
        return replace(template, layers=tuple(layers), iterations=iterations)

    def to_weights(self, network: Network) -> Floats:
        """Invert `to_network` for a `network` with the template's scaling."""
        statistics, n_inputs = self.input_statistics, network.n_inputs
        layers = [layer.copy() for layer in network.layers]
        input_weights = layers[0][1:]
        layers[0][0] += network.scale_inputs(statistics.mean) @ input_weights
        input_weights[~statistics.is_varying] = 0
        layers[-1] /= network.stretch[n_inputs:]
        layers[-1][0] += network.translation[n_inputs:]
        for layer in layers[:-1]:
            layer /= 2
        for layer in layers[1:]:
            layer[1:] /= 2
            layer[0] += layer[1:].sum(axis=0)
        raw_weights = (input_weights * network.stretch[:n_inputs, None])[statistics.is_varying]
        input_weights[statistics.is_varying] = statistics.whiten_weights(raw_weights)
        return np.concatenate([layer.T.ravel() for layer in layers])

    def _make_zero_weights(self) -> tuple[Floats, list[Floats]]:
        weights = np.zeros(count_weights(self.template.sizes))
        return weights, split_layers(weights, self.template.sizes)
