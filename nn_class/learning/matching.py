"""Detection of background groups that duplicate a user's class, with two small trial networks."""

from collections.abc import Callable

import numpy as np

from nn_class.arrays import Floats, Integers
from nn_class.learning.augmentation import UNASSIGNED
from nn_class.learning.plan import TrainingPlan
from nn_class.network import Network

type FitFunction = Callable[[Floats, Integers, int], Network]  # inputs, labels, class count

_ROW_STRIDE = 3  # the trial networks train on a subsample
_EXCLUDE_THRESHOLD, _MERGE_THRESHOLD = 0.3, 0.4  # mean probabilities over a class's rows


def assign_group_labels(
    plan: TrainingPlan, values: Floats, groups: Integers, fit: FitFunction
) -> Integers:
    """Return each group's class index or `UNASSIGNED`, with shape (group_count,).

    Args:
        plan: The groups and their initial labels.
        values: Training rows in random order, shape (row_count, descriptor_count).
        groups: Group index of each row, shape (row_count,).
        fit: Trains a trial network.
    """
    labels = plan.get_group_field("label")
    if plan.is_simulated.any():
        labels = _match_structures(plan, values[::_ROW_STRIDE], groups[::_ROW_STRIDE], fit)
    rows = np.flatnonzero(labels[groups] != UNASSIGNED)
    return _drop_overlapping_groups(plan, labels, values[rows], groups[rows], fit)


def _match_structures(
    plan: TrainingPlan, values: Floats, groups: Integers, fit: FitFunction
) -> Integers:
    """Identify each simulated class with a network trained only on the background structures.

    The overlap test misses these matches, as it separates one crystal at two temperatures.
    """
    labels, structure_ids = plan.get_group_field("label"), plan.get_group_field("structure_id")
    is_user_supplied = plan.get_group_field("is_user_supplied")
    is_crystal, is_background = plan.get_group_field("is_crystal"), labels == plan.background_label
    is_reference = ~is_user_supplied[groups]
    row_ids = structure_ids[groups[is_reference]]
    reference_ids, targets = np.unique(row_ids, return_inverse=True)
    network = fit(values[is_reference], targets, len(reference_ids))
    is_candidate = is_background & ~is_user_supplied & (structure_ids > 0)
    for group in np.flatnonzero(is_user_supplied & plan.is_simulated[labels] & ~is_background):
        if not (groups == group).any():
            continue
        probabilities = network.predict_proba(values[groups == group]).mean(axis=0)
        for index in np.flatnonzero(probabilities > _EXCLUDE_THRESHOLD):
            mask = is_candidate & (structure_ids == reference_ids[index])
            is_available = (labels[mask] == plan.background_label) | (labels[mask] == labels[group])
            is_merged = is_available & is_crystal[mask] & (probabilities[index] > _MERGE_THRESHOLD)
            new_labels = np.where(is_merged, int(labels[group]), UNASSIGNED)
            labels[mask] = new_labels
    return labels


def _drop_overlapping_groups(
    plan: TrainingPlan, labels: Integers, values: Floats, groups: Integers, fit: FitFunction
) -> Integers:
    """Unassign the groups whose mean probability of another named class exceeds `max_overlap`."""
    network = fit(values[::_ROW_STRIDE], labels[groups[::_ROW_STRIDE]], len(plan.classes))
    outputs = network.predict_proba(values)
    outputs[:, plan.background_label] = 0
    outputs[np.arange(len(values)), labels[groups]] = 0
    is_crystal = plan.get_group_field("is_crystal")[groups]
    overlaps = np.where(is_crystal, outputs.sum(axis=1), outputs @ plan.is_simulated)
    limits = np.bincount(groups, minlength=len(labels)) * plan.get_group_field("max_overlap")
    return np.where(np.bincount(groups, overlaps, len(labels)) > limits, UNASSIGNED, labels)
