"""The built wheel is complete, and runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

from support import REPOSITORY_ROOT, write_training_job


def test_wheel_contains_all_package_files_and_trains(tmp_path):
    source_directory, site_directory = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        REPOSITORY_ROOT / "nn_class",
        source_directory / "nn_class",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    expected_files = {
        str(path.relative_to(source_directory))
        for path in source_directory.rglob("*")
        if path.is_file()
    }
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY_ROOT / name, source_directory)
    build_command = [
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        tmp_path,
    ]
    subprocess.run(build_command, cwd=source_directory, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert expected_files <= set(wheel.namelist())
        wheel.extractall(site_directory)
    assert "nn-class = " in next(site_directory.glob("*.dist-info/entry_points.txt")).read_text()

    write_training_job(tmp_path)
    script = "import nn_class.cli.main as cli; print(cli.__file__, cli.main(['input.dat']))"
    environment = os.environ | {"PYTHONPATH": str(site_directory)}
    stdout = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert stdout.splitlines()[-1] == f"{site_directory / 'nn_class' / 'cli' / 'main.py'} 0"
