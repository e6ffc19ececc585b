"""Classify phases of matter with small neural networks."""

# Lazy, because the command line sets the BLAS thread variables before NumPy is imported.
lazy from nn_class.classifier import Classifier

__version__ = "0.1.0"
__all__ = ["Classifier", "__version__"]
