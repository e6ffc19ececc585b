"""The limit on BLAS threads."""

import os
import subprocess
import sys

SCRIPT = """
import numpy
from threadpoolctl import threadpool_info, threadpool_limits
from nn_class.parallel.threads import limit_blas_threads

for _ in range(2):
    with limit_blas_threads():
        pass
import scipy.optimize
with threadpool_limits(2, "blas"), limit_blas_threads():
    print({pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"})
"""
TRAINING_SCRIPT = """
from threadpoolctl import threadpool_info
from nn_class import Classifier
from nn_class.training.callbacks import TrainingCallback

def print_thread_counts(*args, **kwargs):
    print({pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"})

TrainingCallback.on_iteration_end = print_thread_counts
Classifier(iterations=1).fit([[0], [1]], ["a", "b"])
"""


def run_with_two_blas_threads(script):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_limit_covers_blas_loaded_after_first_call():
    assert run_with_two_blas_threads(SCRIPT) == "{1}\n"


def test_first_fit_limits_blas_of_lazily_imported_scipy():
    assert run_with_two_blas_threads(TRAINING_SCRIPT) == "{1}\n"
