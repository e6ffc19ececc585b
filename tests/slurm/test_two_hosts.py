"""A job across two hosts writes the same bytes as one process does."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import MPIRUN, REPOSITORY_ROOT, build_command, write_prediction_job, write_training_job

pytestmark = pytest.mark.hosts


@pytest.fixture(params=["extra", "site"])
def launcher(request):
    ssh_command = os.environ["NN_CLASS_TEST_SSH"]
    if request.param == "extra":
        return [*MPIRUN, "-launcher", "ssh", "-launcher-exec", ssh_command, "-hosts", "host1,host2"]
    site_mpirun = shutil.which("mpirun", path="/usr/bin") or pytest.skip("the system has no mpirun")
    options = "--allow-run-as-root --host host1:2,host2:1 --bind-to none --mca plm_rsh_agent"
    return [site_mpirun, *options.split(), ssh_command]


def read_received_byte_count():
    return int(Path("/sys/class/net/veth0/statistics/rx_bytes").read_text())


def prepare_training(directory):
    write_training_job(directory, row_count=8000, iterations=10)
    return ["input.dat"]


def prepare_prediction(directory):
    table = (REPOSITORY_ROOT / "tests/data/cases/softmax/test.dat").read_text()
    write_prediction_job(directory, table * (10_000_000 // len(table)))
    return ["input.dat"]


def prepare_classification(_directory):
    return ["classify", *[REPOSITORY_ROOT / "examples/interface.dump.gz"] * 3, "-o", "out.dump"]


@pytest.mark.parametrize(
    "prepare_job", [prepare_training, prepare_prediction, prepare_classification]
)
def test_two_host_outputs_match_serial_outputs(tmp_path, launcher, prepare_job):
    outputs = []
    for name, prefix in [("serial", []), ("parallel", [*launcher, "-n", "3"])]:
        directory = tmp_path / name
        directory.mkdir()
        arguments = prepare_job(directory)
        inputs = set(directory.iterdir())
        initial_byte_count = read_received_byte_count()
        subprocess.run(
            [*prefix, *build_command(*arguments)], cwd=directory, check=True, timeout=120
        )
        assert (read_received_byte_count() > initial_byte_count + 2000) == bool(prefix)
        outputs.append({path.name: path.read_bytes() for path in set(directory.iterdir()) - inputs})
    assert outputs[0]
    assert outputs[0] == outputs[1]
