"""scikit-learn's metadata routing."""

import sklearn
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nn_class import Classifier


def test_pipeline_routes_sample_weight_to_score():
    x, y = [[0], [1], [10], [11]], [0, 0, 1, 1]
    with sklearn.config_context(enable_metadata_routing=True):
        classifier = Classifier(2, iterations=1, weight_decay=0)
        assert make_pipeline(StandardScaler(), classifier).fit(x, y).score(x, y) == 1
        weighted_pipeline = clone(
            make_pipeline(classifier.set_score_request(sample_weight=True))
        ).fit(x, y)
        assert weighted_pipeline.score(x, [1, 0, 1, 1], sample_weight=[3, 1, 1, 1]) == 0.5
