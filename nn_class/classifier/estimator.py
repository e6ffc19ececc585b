"""scikit-learn's estimator protocol, without a dependency on scikit-learn."""

import copy
import inspect
import sys
from typing import Any, Self

lazy from sklearn.utils import ClassifierTags, Tags, TargetTags  # used only when sklearn calls
lazy from sklearn.utils.metadata_routing import MetadataRequest

from nn_class.errors import UserError


class NotFittedError(UserError, AttributeError):
    """A method that needs a network was called before `fit` or `load`."""


class DataConversionWarning(UserWarning):
    """An array was reshaped implicitly."""


def resolve_sklearn_class[T: Exception](category: type[T]) -> type[T]:
    """Return scikit-learn's class with the name of `category` if it is loaded, else `category`."""
    return getattr(sys.modules.get("sklearn.exceptions"), category.__name__, category)


class Estimator:
    """Base class that stores each constructor argument unchanged, under its own name."""

    comm: Any
    _weight_request: bool | str | None = None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the constructor's arguments.

        Args:
            deep: Ignored, since no parameter is an estimator.

        Returns:
            The value of each parameter, by name.
        """
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, with effect from the next `fit`.

        Args:
            **params: The new values, by name.

        Returns:
            This classifier.

        Raises:
            UserError: If a name is not a constructor parameter.
        """
        valid_names = self.get_params().keys()
        if unknown_names := params.keys() - valid_names:
            hint = f"Use one of: {', '.join(valid_names)}."
            raise UserError(f"unknown parameter {min(unknown_names)!r}", hint)
        vars(self).update(params)
        return self

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        arguments = (
            f"{name}={value!r}"
            for name, value in self.get_params().items()
            if repr(value) != repr(defaults[name].default)
        )
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __getstate__(self) -> dict[str, Any]:
        """Omit `comm` from pickles, since a communicator is invalid in another process."""
        return vars(self) | {"comm": None}

    def __sklearn_clone__(self) -> Self:
        """Return an unfitted copy that shares `comm`, which cannot be copied."""
        clone = type(self)(**copy.deepcopy(self.get_params(), {id(self.comm): self.comm}))
        if self._weight_request is not None:
            clone._weight_request = self._weight_request
        return clone

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Configure scikit-learn's metadata routing for `score`.

        Args:
            sample_weight: Whether to pass the weights to `score`, or the alias that they have.

        Returns:
            This classifier.
        """
        self._weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        """Describe the metadata that `score` accepts.

        Returns:
            A scikit-learn `MetadataRequest`.
        """
        request = MetadataRequest(owner=type(self).__name__)
        request.score.add_request(param="sample_weight", alias=self._weight_request)
        return request

    def __sklearn_tags__(self) -> Any:
        classifier_tags = ClassifierTags(multi_label=True)
        return Tags("classifier", TargetTags(required=True), classifier_tags=classifier_tags)
