"""Parsing of POSCAR, CONTCAR and XDATCAR files."""

import numpy as np
import pytest
from trajectories_support import EDGE_CASE_DIRECTORY, assert_same_geometry, make_alloy, parse_frames

from nn_class.errors import UserError
from nn_class.trajectories.text_frame import TruncatedFileError


def format_poscar(
    atoms, title="NiAl", scale="1.0", factor=1, names="Ni Al\n", mode="Direct", line_suffix=""
):
    def format_rows(table, line_suffix=""):
        return "".join(
            " ".join(f"{value:.10f}" for value in row) + f"{line_suffix}\n" for row in table
        )

    is_direct = not mode.split("\n")[-1].startswith(("C", "k"))
    coordinates = atoms.get_scaled_positions() if is_direct else atoms.positions / factor
    header = f"{title}\n{scale}\n{format_rows(atoms.cell.array / factor)}{names}40 24\n{mode}\n"
    return header + format_rows(coordinates, line_suffix)


VELOCITY_SECTION = "\n" + "0.1E-02 -0.2E-02 0.0E+00\n" * 64
LATTICE_VELOCITY_SECTION = "Lattice velocities and vectors\n  1\n" + "0.1E-03 0.2E-03 0.3E-03\n" * 6
PREDICTOR_CORRECTOR_SECTION = (
    "\n 1\n 2.0\n 0.1E+01 0.0E+00 0.0E+00 0.0E+00\n" + "0.1E+00 0.2E+00 0.3E+00\n" * 192
)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": "2.5 ! a comment", "factor": 2.5, "mode": "Cartesian"},
        {"scale": "2 3 4", "factor": np.array([2, 3, 4]), "mode": "kartesisch"},
        {"scale": f"{-make_alloy().get_volume():.10f}", "factor": 3, "mode": "Cartesian"},
        {"title": "Ni Al as in VASP 4", "names": ""},
        {"title": "", "names": "Ni_pv/1f5e0a  Al/\n", "mode": "direct", "line_suffix": " Ni"},
        {"title": "64", "mode": "Selective dynamics\nCartesian", "line_suffix": " T F T"},
    ],
)
@pytest.mark.parametrize(
    "trailer",
    [
        "",
        VELOCITY_SECTION,
        LATTICE_VELOCITY_SECTION + VELOCITY_SECTION + PREDICTOR_CORRECTOR_SECTION,
    ],
)
def test_single_and_concatenated_poscars_are_parsed(tmp_path, options, trailer):
    frames = [make_alloy(0), make_alloy(1)]
    for frame_count in (1, 2):
        (tmp_path / "a").write_text(
            "".join(format_poscar(atoms, **options) + trailer for atoms in frames[:frame_count])
        )
        for actual, atoms in zip(parse_frames(tmp_path / "a"), frames[:frame_count], strict=True):
            assert_same_geometry(actual, atoms)
            assert actual.species.tolist() == list(atoms.symbols)


@pytest.mark.parametrize("mode", ["Direct configuration=     1", "", "Direct", " Konfig=  1"])
@pytest.mark.parametrize("has_repeated_header", [False, True])
def test_xdatcar_truncation_is_detected_at_any_offset(tmp_path, mode, has_repeated_header):
    first_text, second_text = (format_poscar(make_alloy(seed), mode=mode) for seed in range(2))
    second_text = second_text if has_repeated_header else second_text.split("\n", 7)[7]
    path = tmp_path / "XDATCAR"
    path.write_text(first_text + second_text[:-1])
    assert_same_geometry(parse_frames(path)[1], make_alloy(1))
    for prefix_length in [*range(3, 220, 3), *range(-45, -1)]:
        path.write_text(first_text + second_text[:prefix_length])
        with pytest.raises(TruncatedFileError, match="frame 2 is truncated"):
            parse_frames(path)


def test_wrong_vasp_atom_count_raises_error(tmp_path):
    path, text = tmp_path / "XDATCAR", (EDGE_CASE_DIRECTORY / "XDATCAR_slash").read_text()
    for atom_count, message in [(3, "line 12: there are more positions"), (5, "line 13: field 1")]:
        path.write_text(text.replace("\n4\n", f"\n{atom_count}\n"))
        with pytest.raises(UserError, match=message):
            parse_frames(path)
