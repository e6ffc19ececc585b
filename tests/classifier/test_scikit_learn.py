"""`Classifier` with scikit-learn's estimator checks and model selection."""

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from nn_class import Classifier

# Checks that do not apply to Classifier, or need a package that is not installed.
SKIPPABLE_CHECKS = {
    "check_array_api_input",
    "check_classifier_data_not_an_array",  # its second half needs pandas
    "check_classifiers_multilabel_output_format_decision_function",
}


@pytest.mark.filterwarnings("ignore:Estimator Classifier does not inherit")
def test_default_classifier_passes_estimator_checks():
    results = check_estimator(Classifier(), on_skip=None)
    assert len(results) > 50
    assert {
        result["check_name"] for result in results if result["status"] != "passed"
    } <= SKIPPABLE_CHECKS


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("load_dataset", "fold_count"), [(load_wine, 3), (load_breast_cancer, 3), (load_digits, 2)]
)
def test_default_accuracy_matches_standardised_mlp(load_dataset, fold_count):
    x, y = load_dataset(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    reference = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    scores, reference_scores = (
        cross_val_score(model, x[order], y[order], cv=fold_count)
        for model in (Classifier(), reference)
    )
    assert scores.mean() > reference_scores.mean() - 0.01


def test_grid_search_sets_parameters_through_pipeline():
    x, y = load_wine(return_X_y=True)
    names = np.array(["a", "b", "c"])[y]
    pipeline = make_pipeline(StandardScaler(), Classifier(iterations=1))
    grid = {"classifier__weight_decay": [1e6, 1]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(x, names)
    assert search.best_params_ == {"classifier__weight_decay": 1}
    assert (search.predict(x) == names).mean() > 0.95
    outputs = cross_val_predict(pipeline, x, names, cv=2, method="predict_proba")
    assert (outputs.argmax(axis=1) == y).mean() > 0.9


def test_clone_copies_parameters_and_is_unfitted():
    fitted_classifier = Classifier([3], iterations=1).fit([[0], [1]], [0, 1])
    cloned_classifier = clone(fitted_classifier)
    assert is_classifier(cloned_classifier)
    assert repr(cloned_classifier) == "Classifier(hidden_nodes=[3], iterations=1)"
    assert cloned_classifier.hidden_nodes is not fitted_classifier.hidden_nodes
    assert not hasattr(cloned_classifier, "classes_")
