import os
import subprocess

import pytest
from hypothesis import settings

from nn_class.cli.main import main

pytest.register_assert_rewrite("support")

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # tests run in parallel

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Run a command line in this process, in an empty directory (`tmp_path`)."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        argv = list(map(str, arguments))
        exit_status = main(argv)
        return subprocess.CompletedProcess(argv, exit_status, *capsys.readouterr())

    return run_command
