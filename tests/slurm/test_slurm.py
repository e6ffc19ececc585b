"""job_NN.slurm under a real Slurm, with each MPI library that is installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    REPOSITORY_ROOT,
    run_process,
    wait_until,
    write_long_training_job,
    write_training_job,
)

from nn_class.formats.weights import read_weights

pytestmark = pytest.mark.slurm


@pytest.fixture(params=["extra", "site"])
def sbatch(request, tmp_path):
    """Submit job_NN.slurm from a directory that mimics a fresh clone, and return the job ID."""
    (tmp_path / ".venv").symlink_to(sys.prefix)
    path = os.defpath
    if request.param == "extra":
        path = f"{Path(sys.executable).parent}:{path}"
    elif not shutil.which("mpirun", path=path):
        pytest.skip("the system has no mpirun")
    root_variables = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

    def submit_job(*options):
        command = [
            "sbatch",
            "--parsable",
            "--output=screen.out",
            *options,
            REPOSITORY_ROOT / "job_NN.slurm",
        ]
        environment = os.environ | root_variables | {"PATH": path}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()

    return submit_job


def wait_for_final_state(job_id, timeout=120):
    def get_state():
        stdout = subprocess.check_output(["scontrol", "show", "job", job_id], text=True)
        return re.search(r"JobState=(\w+)", stdout)[1]

    wait_until(
        lambda: get_state() not in ("PENDING", "RUNNING", "SIGNALING", "COMPLETING"), timeout
    )
    return get_state()


def assert_training_resumes(directory):
    iteration_count = read_weights(directory / "weights.dat").iterations
    write_training_job(directory, row_count=None, run_option=-1, weights_input="weights.dat")
    assert run_process("input.dat", cwd=directory).returncode == 0
    assert np.loadtxt(directory / "cost.dat")[:, 0].tolist() == list(range(1, iteration_count + 4))


def test_batch_script_trains_example(sbatch, tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples")
    (tmp_path / "examples" / "cost.dat").unlink(missing_ok=True)
    assert wait_for_final_state(sbatch()) == "COMPLETED", (tmp_path / "screen.out").read_text()
    assert "running on 8 workers" in (tmp_path / "screen.out").read_text()
    assert np.loadtxt(tmp_path / "examples" / "cost.dat", ndmin=2)[-1, 1] < 0.15


def test_training_resumes_after_scancel(sbatch, tmp_path):
    write_long_training_job(tmp_path, save_frequency=10**6)
    job_id = sbatch("--ntasks=2")
    wait_until((tmp_path / "cost.dat").exists)
    subprocess.run(["scancel", job_id], check=True)
    assert wait_for_final_state(job_id) == "CANCELLED"
    assert_training_resumes(tmp_path)


def test_job_saves_weights_before_time_limit(sbatch, tmp_path):
    # The network is too wide to finish in time. The script requests SIGUSR1 after one minute.
    write_long_training_job(tmp_path, save_frequency=10**6, hidden_nodes="600 600")
    assert (
        wait_for_final_state(sbatch("--ntasks=2", "--time=2"), timeout=240) == "FAILED"
    )  # not TIMEOUT
    assert "stopped by SIGUSR1" in (tmp_path / "screen.out").read_text()
    assert read_weights(tmp_path / "weights.dat").iterations >= 1


def run_srun(directory, interface):
    write_training_job(directory)
    command = [
        "srun",
        f"--mpi={interface}",
        "-n",
        "2",
        sys.executable,
        "-m",
        "nn_class",
        "input.dat",
    ]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=60)


def test_srun_without_mpi_interface_is_rejected(tmp_path):
    result = run_srun(tmp_path, "none")
    assert result.returncode == 1
    assert result.stderr.count("2 unconnected copies") == 1
    assert "--mpi=pmi2" in result.stderr
    assert not (tmp_path / "weights.dat").exists()


@pytest.mark.parametrize("interface", ["pmi2", "pmix"])
def test_srun_with_matching_interface_trains(tmp_path, interface):
    result = run_srun(tmp_path, interface)
    if "Invalid MPI type" in result.stderr:
        pytest.skip(f"this Slurm cannot load {interface}")
    assert result.returncode == 0, result.stderr
    assert "running on 2 workers" in result.stdout
