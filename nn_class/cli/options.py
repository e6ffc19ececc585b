"""The conversion of parsed command-line arguments to workflow arguments."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from nn_class.errors import UserError, quote_text
lazy from nn_class.workflows.label import glob_tables

# A function that adds a command's arguments, and its handler(arguments, comm, logger).
type Command = tuple[Callable[[ArgumentParser], None], Callable[..., None]]


def get_keywords(arguments: Namespace) -> dict[str, Any]:
    """Return `arguments` as workflow keywords. A single ``--classes`` value is split at commas."""
    keywords = dict(vars(arguments))
    if values := keywords.get("classes"):
        names = values if len(values) > 1 else values[0].split(",")
        keywords["classes"] = [name.strip() for name in names]
    return keywords


def parse_source(argument: str) -> tuple[str, str]:
    """Split a CLASS=FILE `argument` at the first '=' that precedes an existing file, if any."""
    indices = [index for index in range(1, len(argument) - 1) if argument[index] == "="]
    if not indices:
        raise UserError(f"{quote_text(argument)} is not CLASS=FILE", "Example: BCC=bcc.txt")
    splits = [(argument[:index].strip(), argument[index + 1 :]) for index in indices]
    return next((split for split in splits if glob_tables(split[1])), splits[0])
