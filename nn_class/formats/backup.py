"""Numbered backups of the files that a job is about to replace."""

import filecmp
import os
from itertools import count
from pathlib import Path

from nn_class.errors import StrPath
from nn_class.formats.atomic import is_stream, replace_file
from nn_class.formats.sidecar import get_sidecar_path
from nn_class.formats.text import convert_read_errors


def create_backups(*paths: StrPath) -> str:
    """Copy `paths` and their sidecars to ``FILE.bakN``, for the first N that is free or identical.

    Returns a message that lists the backups, or "" if all the files are missing or empty.
    """
    sources = [os.fspath(path) for path in paths if not is_stream(path) and os.path.isfile(path)]
    for backup_number in count(1):
        backups = {path: f"{path}.bak{backup_number}" for path in sources if os.path.getsize(path)}
        sidecars = {get_sidecar_path(path): get_sidecar_path(backups[path]) for path in backups}
        if all(_is_free_or_identical(copy, path) for path, copy in (backups | sidecars).items()):
            break
    for path, copy in (backups | sidecars).items():
        if os.path.isfile(path):
            with convert_read_errors(path):
                replace_file(copy, Path(path).read_bytes())
    backup_list = " and ".join(f"'{path}' as '{copy}'" for path, copy in backups.items())
    return f"Kept the previous {backup_list}" if backups else ""


def _is_free_or_identical(copy: str, path: str) -> bool:
    with convert_read_errors(path):
        is_comparable = os.path.isfile(copy) and os.path.isfile(path)
        return filecmp.cmp(path, copy, False) if is_comparable else not os.path.lexists(copy)
