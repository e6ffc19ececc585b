"""Sidecars: JSON files that name the columns of a table, or the inputs and outputs of a network.

A sidecar stores the digest of its data file, and is ignored once that file has changed.
"""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from operator import attrgetter
from typing import Any

import numpy as np

from nn_class.arrays import Floats, Labels
from nn_class.errors import StrPath, UserError
from nn_class.formats.atomic import PathsByRole, is_stream, open_atomic, replace_file
from nn_class.formats.text import convert_read_errors
from nn_class.formats.weights import format_weights
from nn_class.network import Network

type WarningCallback = Callable[[str], None]

SIDECAR_VERSION = 2
SIDECAR_SUFFIXES = CLASSES_SUFFIX, DESCRIPTORS_SUFFIX = ".classes.json", ".descriptors.json"
_MAX_SIDECAR_BYTES = 1 << 24
# The label types that JSON lacks. They are stored as text, and decoding never executes stored code.
_LABEL_PARSERS: dict[type, Callable[[str], object]] = {
    bytes: bytes.fromhex,
    complex: complex,
    Decimal: Decimal,
    Fraction: Fraction,
    date: date.fromisoformat,
    datetime: datetime.fromisoformat,
}
_PARSERS_BY_NAME = {label_type.__name__: parser for label_type, parser in _LABEL_PARSERS.items()}


@dataclass(frozen=True)
class UnresolvedLabel:
    """A placeholder for a label that only the user's code can reconstruct."""

    text: str


@dataclass(frozen=True, eq=False)
class Sidecar:
    """The metadata of a table or a weights file. Fields are None if unknown."""

    labels: Labels | None = None  # (classes,), in the order of the outputs or label columns
    inputs: tuple[str, ...] | None = None  # the input names
    descriptors: dict[str, Any] | None = None  # the descriptor set's name ("set") and "parameters"
    as_matrix: bool = False  # whether the training labels were a 0/1 matrix
    test_table: str | None = None  # the path of the test split, relative to the table's directory
    digest: str | None = None  # the stored SHA-256 of the data file
    extremes: Floats | None = None  # (2, inputs); version 1 of `describe` wrote it, and no digest

    @property
    def class_names(self) -> tuple[str, ...]:
        return () if self.labels is None else tuple(map(str, self.labels))

    @property
    def is_numbered(self) -> bool:
        """Whether the labels are unknown or numeric, so that any class names may replace them."""
        return self.labels is None or self.labels.dtype.kind in "biuf"


def get_sidecar_path(data_path: StrPath, suffix: str = CLASSES_SUFFIX) -> str:
    """Return `data_path`, resolved if it is a symbolic link, with `suffix` appended."""
    return f"{os.path.realpath(data_path) if os.path.islink(data_path) else data_path}{suffix}"


def add_sidecar_paths(
    files: PathsByRole, suffixes: tuple[str, ...] = SIDECAR_SUFFIXES
) -> dict[str, StrPath | None]:
    """Return `files`, extended by their sidecar paths for each of `suffixes`."""
    return dict(files) | {
        f"{role}'s {suffix} file": get_sidecar_path(path, suffix)
        for role, path in files.items()
        for suffix in suffixes
        if path is not None and not is_stream(path)
    }


def compute_file_digest(path: StrPath) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with convert_read_errors(path), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_network_digest(network: Network) -> str:
    """Hash the canonical text, so that the file's line endings and layout do not matter."""
    return hashlib.sha256(format_weights(network)).hexdigest()


def format_sidecar(sidecar: Sidecar, digest: str) -> bytes:
    """Serialise `sidecar` to JSON, for a data file whose SHA-256 is `digest`."""
    content: dict[str, object] = {"version": SIDECAR_VERSION, "sha256": digest, "labels": None}
    if (labels := sidecar.labels) is not None:
        values = (labels.astype(np.int64) if labels.dtype.kind in "mM" else labels).tolist()
        content["labels"] = [_encode_label(label) for label in values]
        content["dtype"] = labels.dtype.kind if labels.dtype.kind in "OSU" else labels.dtype.name
    content |= {"inputs": sidecar.inputs, **(sidecar.descriptors or {})}
    content |= {"as_matrix": sidecar.as_matrix, "test_table": sidecar.test_table}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _encode_label(label: Any) -> object:
    if isinstance(label, np.generic) and label.dtype.kind in "biufcSU":
        label = label.item()
    if (label_type := type(label)) in (str, int, float, bool):
        return label
    if label_type is tuple:
        return [_encode_label(item) for item in label]
    if label_type in _LABEL_PARSERS:
        text = label.hex() if label_type is bytes else str(label)
        return {"type": label_type.__name__, "text": text}
    if isinstance(label, Enum):
        text = f"{label_type.__qualname__}.{label.name}"
        return {"type": "enum", "text": text, "module": label_type.__module__}
    return {"type": "other", "text": repr(label)}


def _decode_label(value: Any) -> object:
    if isinstance(value, list):
        items = tuple(map(_decode_label, value))
        return UnresolvedLabel(repr(value)) if UnresolvedLabel in map(type, items) else items
    if not isinstance(value, dict):
        return value
    if value["type"] in _PARSERS_BY_NAME:
        return _PARSERS_BY_NAME[value["type"]](value["text"])
    if value["type"] == "enum":
        with suppress(KeyError, AttributeError):  # search only modules that are already imported
            if isinstance(member := attrgetter(value["text"])(sys.modules[value["module"]]), Enum):
                return member
    return UnresolvedLabel(str(value["text"]))


def read_sidecar(path: StrPath) -> Sidecar:
    """Read the sidecar at `path`, of any version, without verifying its digest."""
    with convert_read_errors(path), open(path, "rb") as file:
        text = file.read(_MAX_SIDECAR_BYTES)
    try:
        return _parse_sidecar(json.loads(text))
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        message = f"the sidecar is invalid or unsupported ({type(error).__name__}: {error})"
        raise UserError(message, "Restore the file, or do not use it.", path) from None


def _parse_sidecar(content: dict[str, Any]) -> Sidecar:
    if content["version"] not in (1, SIDECAR_VERSION):
        raise ValueError(f"version must be 1 or {SIDECAR_VERSION}, got {content['version']!r}")
    if content["version"] == 1 and "set" in content:  # upgrade a version 1 file of `describe`
        content |= {"labels": content["classes"], "dtype": "U", "inputs": content["columns"]}
        content |= {"sha256": None, "as_matrix": False, "test_table": None}
    labels, inputs, extremes = content["labels"], content["inputs"], content.get("extremes")
    if not (isinstance(labels, list | None) and isinstance(inputs, list | None)):
        raise ValueError("'labels' and 'inputs' must be lists")
    if labels is not None:
        labels = np.fromiter(map(_decode_label, labels), object).astype(content["dtype"])
    return Sidecar(
        labels,
        None if inputs is None else tuple(map(str, inputs)),
        {"set": str(content["set"]), "parameters": dict(content["parameters"])}
        if "set" in content
        else None,
        bool(content["as_matrix"]),
        None if content["test_table"] is None else str(content["test_table"]),
        content["sha256"],
        None if extremes is None else np.array(extremes, float).reshape(2, len(inputs or ())),
    )


def find_sidecar(
    data_path: StrPath, warn: WarningCallback, network: Network | None = None
) -> Sidecar:
    """Return the sidecar whose digest matches a data file, or an empty sidecar.

    Args:
        data_path: The table or weights file.
        warn: Called with a message if the sidecar is stale.
        network: The content of a weights file, or None for a table.
    """
    candidate_paths = (get_sidecar_path(data_path, suffix) for suffix in SIDECAR_SUFFIXES)
    paths = filter(os.path.isfile, candidate_paths)
    sidecars = {path: sidecar for path in paths if (sidecar := read_sidecar(path)).digest}
    if not sidecars:
        return Sidecar()
    digest = compute_file_digest(data_path) if network is None else _compute_network_digest(network)
    for path, sidecar in sidecars.items():
        if sidecar.digest == digest:
            if network is not None:
                _validate_name_counts(sidecar, network, path)
            return sidecar
    warn(f"{next(iter(sidecars))}: the sidecar is ignored, because '{data_path}' has changed")
    return Sidecar()


def _validate_name_counts(sidecar: Sidecar, network: Network, path: StrPath) -> None:
    input_count, output_count = network.n_inputs, network.n_outputs
    class_counts = (0, output_count, max(output_count, 2))  # one output may encode two classes
    has_valid_inputs = len(sidecar.inputs or ()) in (0, input_count)
    if not has_valid_inputs or len(sidecar.class_names) not in class_counts:
        message = f"the stored names do not match {input_count} inputs and {output_count} outputs"
        raise UserError(message, "Correct or remove the sidecar.", path)


def save_network(
    path: StrPath, network: Network, sidecar: Sidecar, manual_layout: bool = False
) -> None:
    """Atomically replace a weights file and its sidecar.

    Args:
        path, network: The weights file and its new content.
        sidecar: The metadata. If it has no class or input names, the sidecar file is removed.
        manual_layout: Whether to omit the activation line, as the C++ tool's manual does.
    """
    with open_atomic(path) as output:
        output.append(format_weights(network, manual_layout), sync=True)
        if is_stream(path):
            return
        sidecar_path = get_sidecar_path(path)
        if sidecar.class_names or sidecar.inputs:
            replace_file(sidecar_path, format_sidecar(sidecar, _compute_network_digest(network)))
        else:
            with suppress(OSError):
                os.unlink(sidecar_path)
