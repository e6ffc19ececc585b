"""Append-only logs: the cost file of training, and collective variables in PLUMED's format."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from nn_class.arrays import Floats
from nn_class.errors import StrPath, UserError
from nn_class.formats.atomic import TemporaryOutput, is_stream, replace_file, validate_outputs
from nn_class.formats.backup import create_backups
from nn_class.formats.text import iter_numbered_lines

_COST_FORMAT = b"%6d  %.6e\n"
_COST_ROW = re.compile(r"\s*(\d{1,10})\s+([-+]?\d+\.\d+e[-+]\d{2,3})\s*", re.ASCII)
_COLVAR_HEADER = "#! FIELDS "


def read_costs(path: StrPath) -> list[tuple[int, float]]:
    """Return (iteration, cost) for each complete row of the cost file `path`."""
    matches = (_COST_ROW.fullmatch(line) for _, line in iter_numbered_lines(path))
    return [(int(match[1]), float(match[2])) for match in matches if match]


class CostWriter:
    """Replaces the cost file `path` at the first write, but keeps rows up to `start_iteration`."""

    def __init__(self, path: StrPath, start_iteration: int) -> None:
        self._path, self._byte_count = path, 0
        is_resumed = start_iteration > 0 and os.path.isfile(path) and not is_stream(path)
        rows = read_costs(path) if is_resumed else []
        self._history = b"".join(_COST_FORMAT % row for row in rows if row[0] <= start_iteration)

    def write_row(self, iteration: int, cost: float) -> None:
        """Append a row with `iteration` and `cost`."""
        text = _COST_FORMAT % (iteration, cost)
        if not self._byte_count:
            text = self._history + text
            replace_file(self._path, text)
        else:
            try:
                TemporaryOutput(self._path, os.fspath(self._path)).append(text)
            except UserError:
                with suppress(OSError):  # remove a partial row, which a full disk can leave
                    os.truncate(self._path, self._byte_count)
                raise
        self._byte_count += len(text)


class ColvarWriter:
    """Writes the COLVAR file `path`. The first write backs up and replaces an existing file."""

    def __init__(self, path: StrPath) -> None:
        validate_outputs({"log": path}, {})
        self._path, self._has_header = os.path.abspath(path), False

    def write_row(self, row: Mapping[str, float]) -> None:
        """Append `row`, which maps column names to values and starts with the step."""
        step, *values = row.values()
        line = f"{step:10.0f}" + "".join(f" {value:12.7g}" for value in values) + "\n"
        if self._has_header:
            TemporaryOutput(self._path, self._path).append(line.encode())
        else:
            create_backups(self._path)
            replace_file(self._path, f"{_COLVAR_HEADER}{' '.join(row)}\n{line}".encode())
            self._has_header = True


def read_colvar(path: StrPath) -> dict[str, Floats]:
    """Return the columns of the COLVAR file `path` by name, each with shape (rows,)."""
    names: list[str] = []
    rows = []
    for line_number, line in iter_numbered_lines(path):
        if line.startswith(_COLVAR_HEADER) and not names:
            names = line.removeprefix(_COLVAR_HEADER).split()
        elif fields := line.partition("#")[0].split():
            try:
                rows.append(np.array(fields, float).reshape(len(names)))
            except ValueError:
                message = f"expected a '{_COLVAR_HEADER}...' header, and one number per field"
                raise UserError(message, "Use an unmodified log.", path, line_number) from None
    if not rows:
        raise UserError("the log has no rows", "Run at least one step first.", path)
    return dict(zip(names, np.array(rows).T, strict=True))
