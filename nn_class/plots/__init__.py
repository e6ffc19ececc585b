"""Figures, rendered without a display. Requires the `plot` extra."""

import io
import os

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from nn_class.errors import StrPath, UserError
from nn_class.formats.atomic import replace_file

MAX_MARKERS = 60  # a line with more points is drawn without markers


def get_figure_format(path: StrPath) -> str:
    """Return the figure format for the suffix of `path`, or raise `UserError` if unsupported."""
    suffix = os.path.splitext(path)[1].lstrip(".").lower() or "png"
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"unsupported figure format '.{suffix}'", "Use .png, .pdf or .svg.", path)
    return suffix


def render_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as the content of a file in `file_format`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=150)
    return buffer.getvalue()


def save_figure(figure: Figure, path: StrPath) -> None:
    """Write `figure` to `path` atomically, in the format that its suffix specifies."""
    replace_file(path, render_figure(figure, get_figure_format(path)))
