"""The cost of the nearest-neighbour search."""

import pytest
from ase.build import bulk

from nn_class.atoms import classify
from nn_class.geometry import nearest


@pytest.mark.parametrize("axis", range(3))
def test_candidate_count_is_independent_of_cluster_separation(monkeypatch, axis):
    select_candidates, block_sizes = nearest._select_nearest_candidates, []

    def record_block_size(block, *arguments):
        block_sizes.append(block.squared_distances.size)
        return select_candidates(block, *arguments)

    def classify_two_clusters(separation):
        block_sizes.clear()
        cluster = bulk("Cu", cubic=True).repeat(7)
        cluster.pbc = False
        shifted_cluster = cluster.copy()
        shifted_cluster.positions[:, axis] += separation
        return classify(cluster + shifted_cluster).fractions, sum(block_sizes)

    monkeypatch.setattr(nearest, "_select_nearest_candidates", record_block_size)
    expected_fractions, reference_count = classify_two_clusters(100)
    fractions, candidate_count = classify_two_clusters(5e6)
    assert fractions == expected_fractions
    assert 0 < candidate_count < 1.3 * reference_count
