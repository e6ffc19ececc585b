"""A small table and classifier that the tests of `Classifier` share."""

import numpy as np

from nn_class import Classifier

SMALL_X, SMALL_Y = np.repeat([[0.0, 1], [5, 2], [9, 7]], 6, axis=0), np.repeat([0, 1, 2], 6)


def make_small_classifier(**settings):
    return Classifier(**{"hidden_nodes": 4, "iterations": 2, "weight_decay": 0.01} | settings)
