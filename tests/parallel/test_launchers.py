"""Launcher detection: every launch method results in exactly one job."""

import os
import subprocess
import sys

import pytest
from support import MPIRUN, assert_user_error, build_command, run_process, write_training_job

from nn_class.parallel.launchers import detect_launcher


def run_training_command(directory, *argv, **options):
    write_training_job(directory)
    result = subprocess.run(
        argv,
        cwd=directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.skipif("NN_CLASS_TEST_MPIRUN" in os.environ, reason="an option of MPICH's launcher")
def test_pmi_port_launcher_without_size_starts_one_job(tmp_path):
    stdout = run_training_command(
        tmp_path, *MPIRUN, "-pmi-port", "-n", "2", *build_command("input.dat")
    )
    assert (stdout.count("running on"), stdout.count("running on 2 workers")) == (1, 1)


@pytest.mark.parametrize(
    "statement", ["subprocess.check_call(argv)", "assert not os.system(shlex.join(argv))"]
)
def test_subprocess_of_mpi_rank_runs_serially(tmp_path, statement):
    script = f"""
import os, shlex, subprocess
from mpi4py import MPI
argv = {build_command("input.dat")}
if MPI.COMM_WORLD.rank == 0:
    {statement}
MPI.COMM_WORLD.Barrier()
"""
    assert "running on 1 worker\n" in run_training_command(
        tmp_path, *MPIRUN, "-n", "2", sys.executable, "-c", script
    )


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ('"$@" input.dat; true', "running on 2 workers"),
        ('if mkdir first; then "$@" --version; fi', "nn-class 0."),
        ('if mkdir first; then NN_CLASS_MPI=0 "$@" input.dat; fi', "running on 1 worker"),
    ],
)
def test_shell_wrapper_under_mpirun_prints_output_once(tmp_path, script, expected):
    assert (
        run_training_command(
            tmp_path, *MPIRUN, "-n", "2", "sh", "-c", script, "sh", *build_command()
        ).count(expected)
        == 1
    )


@pytest.mark.parametrize("variable", ["PMIX_RANK", "PALS_RANKID"])
def test_only_rank_zero_runs_without_size_or_mpi_library(tmp_path, variable):
    write_training_job(tmp_path)
    environment = os.environ | {"MPI4PY_LIBMPI": str(tmp_path / "absent.so")}
    assert_user_error(run_process("input.dat", cwd=tmp_path, env=environment | {variable: "1"}))
    assert not (tmp_path / "weights.dat").exists()
    assert run_process("input.dat", cwd=tmp_path, env=environment | {variable: "0"}).returncode == 0


def test_unconnected_processes_are_rejected(tmp_path):
    write_training_job(tmp_path)
    slurm_variables = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}
    result = run_process("input.dat", cwd=tmp_path, env=os.environ | slurm_variables)
    assert_user_error(result, "2 unconnected copies", "--mpi=")
    assert not (tmp_path / "weights.dat").exists()


def test_missing_mpi_library_fails_only_under_launcher(tmp_path):
    write_training_job(tmp_path)
    environment = os.environ | {"MPI4PY_LIBMPI": str(tmp_path / "absent.so")}
    assert run_process("input.dat", cwd=tmp_path, env=environment).returncode == 0
    result = run_process("input.dat", cwd=tmp_path, env=environment | {"PMI_SIZE": "2"})
    assert_user_error(result, "no MPI library", "'mpi' extra")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, (0, 1)),  # a plain process in a batch script
        ({"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}, (0, 1)),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMI_SIZE": "8", "PMI_RANK": "5"}, (5, 8)),
        ({"SLURM_STEP_NUM_TASKS": "1", "PMI_ID": "1", "MPI_LOCALNRANKS": "4"}, (1, 4)),
        ({"SLURM_STEP_NUM_TASKS": "2", "FLUX_JOB_SIZE": "6", "FLUX_TASK_RANK": "3"}, (3, 6)),
        ({"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "4", "PMIX_RANK": "0"}, (0, 4)),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMIX_RANK": "6", "PMIX_NAMESPACE": "prte@1"}, (6, 7)),
        ({"SLURM_STEP_NUM_TASKS": "8", "PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.1"}, (0, 8)),
    ],
)
def test_detect_launcher_returns_rank_and_size(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert detect_launcher()[:2] == expected
