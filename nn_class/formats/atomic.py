"""Atomic file replacement: after any failure, either the old or the new content is complete."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from xopen import xopen

from nn_class.errors import StrPath, UserError, convert_os_errors
from nn_class.formats.text import compress_bytes, open_decompressed, split_compression_suffix

type PathsByRole = Mapping[str, StrPath | None]  # keys, such as "test output", appear in errors

# A redirected stream that is reopened by name gets a second file offset, and overwrites itself.
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


def convert_write_errors(path: StrPath) -> AbstractContextManager[None]:
    """Convert an `OSError` from writing `path` within the block to a `UserError`."""
    hint = "Check that the directory exists, is writable and has free space."
    return convert_os_errors(path, "write", hint)


def is_pipe(path: StrPath) -> bool:
    """Return whether `path` is a pipe or a device, which can be read only once."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def is_stream(path: StrPath) -> bool:
    """Return whether `path` is an output such as /dev/null, which is written but never replaced."""
    return os.path.abspath(path).startswith((*_STANDARD_STREAMS, "/dev/fd/")) or is_pipe(path)


def is_same_file(first: StrPath, second: StrPath) -> bool:
    """Return whether the paths `first` and `second` refer to one file, which need not exist."""
    if os.path.exists(first) and os.path.exists(second):
        return os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)


@dataclass(frozen=True)
class TemporaryOutput:
    """The new content of `path`, stored at `temporary_path`. Workers may append one at a time."""

    path: StrPath
    temporary_path: str

    def append(self, data: bytes | memoryview, sync: bool = False) -> None:
        """Compress and append `data`, and flush it to disk if `sync` is set."""
        self.append_compressed(self.compress_data(data), sync)

    def compress_data(self, data: bytes | memoryview) -> bytes | memoryview:
        """Compress `data` if the path ends in .gz, .bz2, .xz or .zst. This can run in parallel."""
        return compress_bytes(data, self.path) if len(data) else data

    def append_compressed(self, data: bytes | memoryview, sync: bool = False) -> None:
        """Append `data` from `compress_data`, and flush it to disk if `sync` is set."""
        # Reopen for each write: on NFS, other nodes see the data only after a close.
        target = _STANDARD_STREAMS.get(self.temporary_path, self.temporary_path)
        is_path = isinstance(target, str)
        with convert_write_errors(self.path), open(target, "ab", closefd=is_path) as file:
            file.write(data)
            if sync and not is_stream(self.path):
                file.flush()
                os.fsync(file.fileno())

    def merge_compressed_streams(self) -> None:
        """Recompress concatenated gzip or zstd streams as one, since OVITO reads only the first."""
        codec = split_compression_suffix(self.path)[1]
        if codec not in ("gz", "zst") or is_stream(self.path):
            return
        with (
            _create_temporary_output(self.path) as merged_output,
            open_decompressed(self.temporary_path) as source,
            convert_write_errors(self.path),
        ):
            with xopen(merged_output.temporary_path, "wb", threads=0, format=codec) as target:
                shutil.copyfileobj(source, target, 1 << 20)
            os.replace(merged_output.temporary_path, self.temporary_path)


@contextmanager
def _create_temporary_output(path: StrPath) -> Iterator[TemporaryOutput]:
    """Create an empty hidden file next to the resolved `path`, and remove it after the block."""
    if is_stream(path):
        with convert_write_errors(path):
            stream = open(path, "ab")  # noqa: SIM115  (kept open, or a pipe's reader gets EOF)
        with stream:
            yield TemporaryOutput(path, os.fspath(path))
        return
    target = os.path.realpath(path)
    directory, name = os.path.split(target)
    temporary_path = os.path.join(directory, f".{name[:50]}.{os.urandom(4).hex()}.part")
    try:
        with convert_write_errors(path):
            if os.path.lexists(target):
                open(target, "r+b").close()  # fails for a directory or a read-only file
            open(temporary_path, "xb").close()
        with suppress(OSError):  # the target may be new, or its file system may have no modes
            shutil.copymode(target, temporary_path)
        yield TemporaryOutput(path, temporary_path)
    finally:
        with suppress(OSError):
            os.unlink(temporary_path)


@contextmanager
def open_atomic(path: StrPath) -> Iterator[TemporaryOutput]:
    """Yield an output that replaces `path` if the block ends without an exception."""
    with _create_temporary_output(path) as output:
        yield output
        if not is_stream(path):
            with convert_write_errors(path):
                if split_compression_suffix(path)[1] and not os.path.getsize(output.temporary_path):
                    output.append_compressed(compress_bytes(b"", path))
                os.replace(output.temporary_path, os.path.realpath(path))


def replace_file(path: StrPath, data: bytes) -> None:
    """Replace the content of `path` with `data`, which is flushed to disk first."""
    with open_atomic(path) as output:
        output.append(data, sync=True)


def validate_outputs(outputs: PathsByRole, protected_paths: PathsByRole) -> None:
    """Check that `outputs` are writable, and differ from each other and `protected_paths`."""
    reserved_paths = {role: path for role, path in protected_paths.items() if path is not None}
    for role, path in outputs.items():
        if path is None or is_stream(path):
            continue
        for reserved_role, reserved_path in reserved_paths.items():
            if is_same_file(path, reserved_path):
                message = f"the {role} would overwrite the {reserved_role}"
                raise UserError(message, f"Use a different path for the {role}.", path)
        reserved_paths[role] = path
        with _create_temporary_output(path):
            pass
