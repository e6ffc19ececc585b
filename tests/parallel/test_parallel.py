"""Jobs with several workers, started by mpirun or forked for `nthreads`."""

import gzip
import os
import pty
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from support import (
    REPOSITORY_ROOT,
    assert_user_error,
    build_command,
    read_example_rows,
    run_process,
    wait_until,
    write_long_training_job,
    write_prediction_job,
    write_training_job,
)

from nn_class.formats.weights import read_weights
from nn_class.parallel import SERIAL, fork_workers

requires_two_cores = pytest.mark.skipif(os.process_cpu_count() < 2, reason="needs two cores")
requires_procfs = pytest.mark.skipif(
    not Path("/proc/self").exists(), reason="finds workers in /proc"
)

# Four blocks, so that half of eight ranks have none, and enough steps for cross-validation.
JOB_SETTINGS = {"row_count": 4000, "iterations": 10, "optimizer_max": 200, "hidden_nodes": "6 6"}


def run_and_read_outputs(directory, rank_count=None, names=("weights.dat", "cost.dat")):
    result = run_process("input.dat", cwd=directory, rank_count=rank_count)
    assert result.returncode == 0, result.stderr
    return result.stdout, [(directory / name).read_bytes() for name in names]


@pytest.fixture(scope="module")
def serial_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serial")
    write_training_job(directory, **JOB_SETTINGS)
    return run_and_read_outputs(directory)[1]


@pytest.mark.parametrize("rank_count", [2, 3, 8])
def test_weights_are_identical_for_any_rank_count(tmp_path, serial_files, rank_count):
    write_training_job(tmp_path, **JOB_SETTINGS, nthreads=8)
    stdout, files = run_and_read_outputs(tmp_path, rank_count)
    assert stdout.count(f"running on {rank_count} workers") == 1
    assert files == serial_files


@requires_two_cores
def test_forked_workers_match_serial_weights_on_irregular_table(tmp_path, serial_files):
    write_training_job(tmp_path, **JOB_SETTINGS, nthreads=2)
    irregular_table = "a title\n" + read_example_rows(4000).replace("\n", "\n# note\n", 700)
    (tmp_path / "train.dat").write_bytes(gzip.compress(irregular_table.encode(), 1))
    stdout, files = run_and_read_outputs(tmp_path)
    assert "running on 2 workers" in stdout
    assert files == serial_files


@requires_procfs
def test_nthreads_respects_cpu_affinity(tmp_path):
    write_training_job(tmp_path, row_count=4000, nthreads=8)
    single_core_mask = [min(os.sched_getaffinity(0))]
    result = run_process(
        "input.dat", cwd=tmp_path, preexec_fn=lambda: os.sched_setaffinity(0, single_core_mask)
    )
    assert "running on 1 worker\n" in result.stdout


def test_parallel_prediction_preserves_row_order(tmp_path):
    table = read_example_rows(20_000) + read_example_rows(3000)
    results = []
    for rank_count, nthreads in [(None, 1), (None, 2), (3, 1)]:
        write_prediction_job(tmp_path, table, nthreads=nthreads)
        stdout, files = run_and_read_outputs(tmp_path, rank_count, ("output.dat", "error.dat"))
        results.append((stdout.splitlines()[1:], files))
    assert results[0] == results[1] == results[2]
    output_rows, input_rows = np.loadtxt(tmp_path / "output.dat"), np.loadtxt(tmp_path / "test.dat")
    assert np.array_equal(output_rows[:, :14], input_rows[:, :14])


@pytest.mark.parametrize(("rank_count", "nthreads"), [(3, 1), (None, 2)])
@pytest.mark.parametrize("write_job", [write_training_job, write_prediction_job])
def test_first_invalid_row_is_reported_once(tmp_path, write_job, rank_count, nthreads):
    write_job(tmp_path, nthreads=nthreads)
    table = "# top\n" + read_example_rows(11_000) + "\nnan\n" + read_example_rows(11_000) + "x\n"
    for name in ("train.dat", "test.dat"):
        (tmp_path / name).write_text(table)
    assert_user_error(run_process("input.dat", cwd=tmp_path, rank_count=rank_count), "line 11003")


@pytest.mark.parametrize("overrides", [{"iterations": "many"}, {"weights_output": "/dev/full"}])
def test_error_on_root_terminates_all_ranks(tmp_path, overrides):
    write_training_job(tmp_path, **overrides)
    assert_user_error(run_process("input.dat", cwd=tmp_path, rank_count=3))


def find_worker_pids(directory):
    """Return the PIDs of the nn_class processes whose working directory is `directory`."""
    pids = []
    for proc_path in Path("/proc").glob("[0-9]*"):
        try:
            arguments = (proc_path / "cmdline").read_bytes().split(b"\0")
            if (proc_path / "cwd").resolve() == directory and arguments[1:3] == [
                b"-m",
                b"nn_class",
            ]:
                pids.append(int(proc_path.name))
        except OSError:
            continue
    return sorted(pids)


@contextmanager
def start_long_running_job(directory, rank_count, **overrides):
    write_long_training_job(directory, **overrides)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        build_command("input.dat", rank_count=rank_count), cwd=directory, text=True, **pipes
    ) as process:
        try:
            wait_until((directory / "cost.dat").exists)
            yield process
        finally:
            process.terminate()


@requires_procfs
@pytest.mark.parametrize(
    ("name", "rank_count", "nthreads"),
    [
        ("SIGINT", None, 1),
        ("SIGTERM", None, 2),
        ("SIGUSR1", 2, 1),
        ("SIGHUP", None, 2),
        ("SIGXCPU", 2, 1),
    ],
)
def test_signal_to_one_worker_saves_weights_and_stops_job(
    tmp_path, run_cli, name, rank_count, nthreads
):
    with start_long_running_job(
        tmp_path, rank_count, nthreads=nthreads, save_frequency=10**6
    ) as process:
        os.kill(find_worker_pids(tmp_path)[-1], signal.Signals[name])
        assert process.wait(30) == 128 + signal.Signals[name]
        assert process.stderr.read().count(f"stopped by {name}") == 1
    assert not list(tmp_path.glob(".*.part"))
    iteration_count = read_weights("weights.dat").iterations
    run_cli(write_training_job(".", None, run_option=-1, weights_input="weights.dat"))
    assert np.loadtxt("cost.dat")[:, 0].tolist() == list(range(1, iteration_count + 4))


def test_sighup_saves_and_stops_job_except_under_nohup(tmp_path):
    write_long_training_job(tmp_path, save_frequency=10**6)
    cost_path = tmp_path / "cost.dat"
    for prefix, exit_status in [([], 129), (["nohup"], 143)]:
        cost_path.unlink(missing_ok=True)
        master_fd, slave_fd = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
        with subprocess.Popen(
            [*prefix, *build_command("input.dat")], cwd=tmp_path, **streams
        ) as process:
            os.close(slave_fd)
            wait_until(cost_path.exists)
            os.close(master_fd)
            process.send_signal(signal.SIGHUP)
            if prefix:
                size = cost_path.stat().st_size
                wait_until(lambda size=size: cost_path.stat().st_size > size + 100)
                process.terminate()
            assert process.wait(30) == exit_status
        assert read_weights(tmp_path / "weights.dat").iterations == len(
            np.loadtxt(cost_path, ndmin=2)
        )


def test_interrupted_rerun_backs_up_previous_network(tmp_path, run_cli):
    run_cli(write_training_job(".", class_names="a b c d e"))
    names = ["weights.dat{}", "cost.dat{}", "weights.dat{}.classes.json"]
    original_contents = [Path(name.format("")).read_bytes() for name in names]
    with start_long_running_job(tmp_path, None) as process:
        wait_until(lambda: Path("weights.dat").read_bytes() != original_contents[0])
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert [Path(name.format(".bak1")).read_bytes() for name in names] == original_contents
    assert "previous 'weights.dat' as 'weights.dat.bak2'" in run_cli(write_training_job(".")).stdout
    for _ in range(2):  # identical results reuse the backup
        assert "weights.dat.bak3" in run_cli("input.dat").stdout
    resume_settings = {"run_option": -1, "weights_input": "weights.dat"}
    assert "Kept" not in run_cli(write_training_job(".", **resume_settings)).stdout
    resume_settings["weights_input"] = "weights.dat.bak1"
    assert "weights.dat.bak4" in run_cli(write_training_job(".", **resume_settings)).stdout


@requires_two_cores
def test_fork_in_multithreaded_process_emits_no_warning(recwarn):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with fork_workers(SERIAL, 2) as comm:
            squares = comm.map_in_order(lambda number: number**2, range(5))
    assert squares == [0, 1, 4, 9, 16]
    assert not recwarn.list


def test_sigterm_to_launcher_saves_weights(tmp_path):
    with start_long_running_job(tmp_path, 2, save_frequency=10**6) as process:
        process.terminate()
        assert process.wait(30) != 0
    assert read_weights(tmp_path / "weights.dat").iterations >= 1


@requires_procfs
@requires_two_cores
@pytest.mark.parametrize(("rank_count", "worker_index"), [(2, 1), (None, 1), (None, 0)])
def test_killed_worker_terminates_job(tmp_path, rank_count, worker_index):
    with start_long_running_job(tmp_path, rank_count, nthreads=2) as process:
        os.kill(find_worker_pids(tmp_path)[worker_index], signal.SIGKILL)
        assert process.wait(30) != 0
        wait_until(lambda: not find_worker_pids(tmp_path))
        assert "Traceback" not in process.stderr.read()


def test_unhandled_exception_on_one_rank_aborts_job(tmp_path):
    write_training_job(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(
        "from nn_class.parallel import mpi\n"
        "if mpi.detect_launcher().rank == 1:\n"
        "    mpi.MpiCommunicator.reduce_sum = None\n"
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{REPOSITORY_ROOT}"}
    result = run_process("input.dat", cwd=tmp_path, rank_count=2, env=environment)
    assert result.returncode != 0
    assert "TypeError" in result.stderr


@pytest.mark.parametrize("arguments", [("report", "input.dat"), ("spins", "--plot", "figure.png")])
def test_missing_matplotlib_fails_on_all_ranks_without_deadlock(tmp_path, arguments):
    """Every rank must resolve the lazy import, or only the root would leave the collective call."""
    (tmp_path / "matplotlib.py").write_text("raise ModuleNotFoundError(name='matplotlib')\n")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT), "MPIEXEC_TIMEOUT": "30"}
    result = run_process(*arguments, cwd=tmp_path, rank_count=2, env=environment)
    assert_user_error(result, "requires the 'plot' extra")
