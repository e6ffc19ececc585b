"""Run the code blocks in the manual, and check its links and its command reference."""

import os
import re
import subprocess
import sys
from pathlib import Path

from support import REPOSITORY_ROOT


def extract_code_blocks(page_name, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```",
        (REPOSITORY_ROOT / "docs" / page_name).read_text(),
        re.M | re.S,
    )


def run_command(command, working_directory):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        command,
        cwd=working_directory,
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


def test_tutorial_produces_documented_output_and_report(tmp_path):
    (tmp_path / "testdata").symlink_to(REPOSITORY_ROOT / "testdata")
    stdout = run_command(["sh", "-ec", "".join(extract_code_blocks("tutorial.md", "sh"))], tmp_path)
    (expected_output,) = extract_code_blocks("tutorial.md", "text")
    assert expected_output in stdout
    accuracy = re.search(r"L1 accuracy: (\S+)", stdout)[1]
    assert 95 < float(accuracy) < 97
    report_html = (tmp_path / "tutorial" / "report.html").read_text()
    assert f">{accuracy}%<" in report_html
    assert ">liquid<" in report_html
    assert ">G2_5.3<" in report_html

    (program,) = extract_code_blocks("tutorial.md", "python")
    stdout = run_command([sys.executable, "-c", program], tmp_path / "tutorial")
    assert stdout.splitlines() == re.findall(r"  # (.*)", program)


def test_classifier_example_trains_and_saves_weights(tmp_path):
    for directory in ("examples", "testdata"):
        (tmp_path / directory).symlink_to(REPOSITORY_ROOT / directory)
    stdout = run_command(
        [sys.executable, "-c", extract_code_blocks("python.md", "python")[0]], tmp_path
    )
    assert float(stdout) > 0.9
    assert (tmp_path / "weights.dat").exists()


def test_custom_descriptor_example_prints_documented_output(tmp_path):
    (program,) = extract_code_blocks("descriptors.md", "python")
    assert run_command([sys.executable, "-c", program], tmp_path).splitlines() == re.findall(
        r"  # (.*)", program
    )


def test_command_reference_lists_every_command_and_option(tmp_path):
    sections = re.split(
        r"^## `nn-class (\w+)`", (REPOSITORY_ROOT / "docs" / "commands.md").read_text(), flags=re.M
    )
    section_by_command = dict(zip(sections[1::2], sections[2::2], strict=True))
    main_help = run_command(["nn-class", "--help"], tmp_path)
    for command in re.findall(r"^    (\w+)", main_help, re.M):
        command_help = run_command(["nn-class", command, "--help"], tmp_path)
        options = re.findall(r"^  (--[\w-]+)", command_help, re.M)
        reference_text = section_by_command[command]
        if command == "classify":  # The prl options are listed once, under describe.
            reference_text += section_by_command["describe"]
        assert [option for option in options if option not in reference_text] == []


def test_relative_links_and_anchors_exist():
    for page in [
        *REPOSITORY_ROOT.glob("*.md"),
        *REPOSITORY_ROOT.glob("docs/*.md"),
        REPOSITORY_ROOT / "testdata" / "README.md",
    ]:
        for link_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link_path if link_path else page
            assert target.exists(), f"{page.name}: {link_path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {link_path}#{anchor}"
