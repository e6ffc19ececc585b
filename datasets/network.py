"""Retrain the built-in network and the reference network: ``python -m datasets.network``."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from datasets.dynamics import simulate_runs
from datasets.samples import UNLABELLED, Sample, generate_simulated_samples
from datasets.synthetic import SAMPLE_GENERATORS
from datasets.training_runs import generate_training_runs
from nn_class import Classifier
from nn_class.atoms import Descriptors, describe
from nn_class.structures import model as built_in

_HIDDEN_NODES, _WEIGHT_DECAY = (64, 48), 10


def generate_training_samples(cache_directory: Path) -> Iterator[Sample]:
    """Yield all training frames, with unsampled atoms set to `UNLABELLED`.

    Simulations are read from `cache_directory`.
    """
    rng = np.random.default_rng(0)
    for samples in (
        generate_simulated_samples(cache_directory, rng),
        *(source(rng) for source in SAMPLE_GENERATORS),
    ):
        for frame, labels, probabilities in samples:
            yield Sample(
                frame, np.where(rng.random(len(labels)) < probabilities, labels, UNLABELLED)
            )


def train_network(samples: list[Sample], descriptors: Descriptors, seed: int) -> Classifier:
    """Fit a classifier with the random `seed` to the `descriptors` of the labelled `samples`."""
    rows = [describe(frame, descriptors)[labels != UNLABELLED] for frame, labels, _ in samples]
    labels = np.concatenate([labels[labels != UNLABELLED] for _, labels, _ in samples])
    classifier = Classifier(
        _HIDDEN_NODES, weight_decay=_WEIGHT_DECAY, random_state=seed, verbose=True
    )
    return classifier.fit(np.concatenate(rows), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work-directory", type=Path, default=Path("build/datasets"), help="simulation cache"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=built_in.WEIGHTS_PATH.parent,
        help="directory for the weights files",
    )
    arguments = parser.parse_args()
    simulate_runs(generate_training_runs(), arguments.work_directory)
    samples = list(generate_training_samples(arguments.work_directory))
    for seed, weights_path, descriptors in (
        (1, built_in.WEIGHTS_PATH, built_in.DESCRIPTORS),
        (2, built_in.REFERENCE_WEIGHTS_PATH, built_in.REFERENCE_DESCRIPTORS),
    ):
        # Save in the work directory first, because the package does not include the sidecar.
        temporary_path = arguments.work_directory / weights_path.name
        train_network(samples, descriptors, seed).save(temporary_path)
        (arguments.output / weights_path.name).write_bytes(temporary_path.read_bytes())


if __name__ == "__main__":
    main()
