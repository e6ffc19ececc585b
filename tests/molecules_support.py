"""Reference cases and small dumps, for the tests of molecules."""

import gzip
from pathlib import Path

import numpy as np

DATA_DIRECTORY = Path(__file__).parent / "molecules" / "data"


def read_text(path):
    content = Path(path).read_bytes()
    return (gzip.decompress(content) if str(path).endswith(".gz") else content).decode()


def read_dump_frames(path):
    """Return each frame's nine header lines and the tokens of its atom lines."""
    sections = read_text(path).split("ITEM: TIMESTEP\n")[1:]
    frames = [["ITEM: TIMESTEP", *section.splitlines()] for section in sections]
    return [(lines[:9], [line.split() for line in lines[9:]]) for lines in frames]


def write_dump(path, frames):
    with open(path, "w") as file:
        for header, rows in frames:
            lines = [*header[:3], str(len(rows)), *header[4:], *(" ".join(row) for row in rows)]
            file.write("\n".join(lines) + "\n")
    return path


def read_columns(path, *names):
    """Return the columns `names` of all frames, with shape (atoms, names)."""
    frames = read_dump_frames(path)
    indices = [frames[0][0][8].split()[2:].index(name) for name in names]
    return np.array(
        [[row[index] for index in indices] for _, rows in frames for row in rows], float
    )
