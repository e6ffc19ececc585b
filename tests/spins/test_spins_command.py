import re
import subprocess
import sys

import numpy as np
import pytest
from support import run_process

from nn_class.spins import Configurations, Model, find_transition, paper, paper_method_in

FAST_ARGUMENTS = "spins", "--size", 8, "--sweeps", 75, "--beta", 0.2, 0.8, "--seed", 3


def test_serial_forked_and_mpi_results_are_equal(tmp_path):
    serial_result = find_transition(Model(), 8, (0.2, 0.8), sweeps=75, seed=3, workers=1)
    fork_result = run_process(*FAST_ARGUMENTS, cwd=tmp_path)
    mpi_result = run_process(*FAST_ARGUMENTS, cwd=tmp_path, rank_count=3)
    assert (fork_result.returncode, fork_result.stderr, mpi_result.returncode) == (0, "", 0)
    assert fork_result.stdout == mpi_result.stdout
    assert re.fullmatch(r"beta_c = 0\.4\d+ \+- 0\.0\d+", str(serial_result))
    assert fork_result.stdout.splitlines()[-1] == str(serial_result)


def test_matplotlib_is_not_imported_without_plot_option():
    program = (
        "import sys; from nn_class.cli.main import main; "
        "sys.exit(main('spins --size 8 --coupling 0'.split()) or 'matplotlib' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1].startswith("no transition found: ")


def test_temperature_file_prints_critical_temperature_and_writes_figure(
    run_cli, tmp_path, ising_samples
):
    np.savez("samples.npz", spins=ising_samples[0], T=1 / ising_samples[1])
    result = run_cli("spins", "samples.npz", "--plot", "found.svg")
    temperature_tokens, beta_tokens = (line.split() for line in result.stdout.splitlines()[-2:])
    assert (temperature_tokens[0], beta_tokens[0]) == ("T_c", "beta_c")
    assert float(temperature_tokens[2]) == pytest.approx(2.269, abs=0.1)
    assert "L = 16" in (tmp_path / "found.svg").read_text()
    assert run_cli("spins", "samples.npz", "--shuffle", "--plot", "none.svg").returncode == 0
    assert "no transition found" in (tmp_path / "none.svg").read_text()


def test_paper_method_reproduces_published_table_and_figures(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(paper, "RUN_COUNT", 2)
    result = run_cli(
        "spins", "--method", "paper", "--size", 8, "--workers", 1, "--plot", "paper.svg"
    )
    fits = dict(re.findall(r"^8 +(CNN|FC) +([\d.]+)", result.stdout, re.M))
    assert float(fits["CNN"]) == pytest.approx(0.478915, abs=0.03)
    assert float(fits["FC"]) == pytest.approx(0.462494, abs=0.03)
    assert result.stdout.splitlines()[-1].startswith(f"beta_c = {fits['CNN']} +- ")
    svg_text = (tmp_path / "paper.svg").read_text()
    assert re.findall(r"Figure (\d)", svg_text) == list("113345")
    assert "(A)" in svg_text and "(B)" in svg_text


def test_paper_fit_on_free_spins_fails_shuffled_control(monkeypatch):
    monkeypatch.setattr(paper, "RUN_COUNT", 1)
    spins = np.random.default_rng(0).integers(2, size=(10_000, 8, 8))
    data = Configurations.of(spins, temperature=np.linspace(0.1, 5, 10_000))
    for result in paper_method_in(data, workers=1).values():
        assert result.median_run.fit.r_squared > 0.8
        assert re.match("no transition found: .* unreliable: shuffled labels", str(result))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--size 3", "lattice size must be an integer from 4 to 256, got 3"),
        ("--size 100000", "from 4 to 256, got 100000"),
        ("--size 8 16", "one --size"),
        ("--beta 0.5 0.2", "LOW < HIGH"),
        ("--beta -1e-2 1", "LOW < HIGH"),
        ("--beta 0 inf", "finite"),
        ("--beta nan 1", "finite"),
        ("--coupling nan", "coupling must be 0 or of magnitude 1e-12 to 1e12, got nan"),
        ("--states 1", "Potts states must be an integer from 2 to 64, got 1"),
        ("--model ising --states 3", "--model potts"),
        ("--seed -1", "seed must be an integer >= 0, got -1"),
        ("--sweeps 0", "sweeps must be an integer from 1 to 100,000,000, got 0"),
        ("--workers 0", "must be an integer >= 1, got 0"),
        ("--method paper --beta 0 1", "above 0"),
        ("--method paper --size 8 256 --states 3", "inputs"),
        ("--plot figure.doc", "unsupported figure format"),
        ("--plot missing/figure.png", "cannot write"),
        ("absent.npz", "cannot read"),
        ("absent.npz --size 8", "for the sampler"),
        ("data.png --plot data.png", "would overwrite"),
    ],
)
def test_invalid_options_print_error_without_traceback(run_cli, options, message):
    result = run_cli("spins", *options.split())
    assert result.returncode == 1
    assert message in result.stderr and "Traceback" not in result.stderr
