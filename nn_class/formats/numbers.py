"""Vectorised conversion between arrays and decimal text. Text arrays hold ASCII codes."""

import re

import numpy as np
from numpy.typing import NDArray

from nn_class.arrays import Floats, Integers

CPP_MAX_LINE_BYTES = 999  # without the newline
_SPACE, _NEWLINE, _ZERO, _MINUS = b" \n0-"
_FIELD_BYTES = 16

# A "%15.6e " field is written as two 64-bit words: "  -d.ddd" (head) and "ddde+dd " (tail).
_WORD_DTYPE = np.dtype("<u8")
_MAX_EXPONENT = 290  # above this, scaling by a power of ten could overflow
_TIE_THRESHOLD = 0.5 - 1e-7  # the scaling error is below 3e-9 units of the last digit
_SCIENTIFIC_BLOCK_SIZE, _FIXED_BLOCK_SIZE, _PARSER_BLOCK_SIZE = 16_384, 32_768, 8192  # values


def _build_digit_table(entry_count: int, byte_offsets: list[int]) -> NDArray[np.uint64]:
    """Return a word for each integer below `entry_count`, with its digits at `byte_offsets`."""
    numbers = np.arange(entry_count, dtype=_WORD_DTYPE)
    words = np.zeros(entry_count, _WORD_DTYPE)
    for power, byte_offset in enumerate(reversed(byte_offsets)):
        words |= (numbers // 10**power % 10 + _ZERO) << 8 * byte_offset
    return words


def _pack_word(text: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(text, "little"))


_EXPONENTS = range(-_MAX_EXPONENT, _MAX_EXPONENT + 2)
_SCALES = np.array([float(f"1e{6 - exponent}") for exponent in _EXPONENTS])
_HEAD_WORDS = _build_digit_table(10_000, [3, 5, 6, 7]) | _pack_word(b"   \0.")
_HEAD_WORDS = np.append(_HEAD_WORDS, _HEAD_WORDS ^ _pack_word(b"\0\0 ") ^ _pack_word(b"\0\0-"))
_TAIL_WORDS = _build_digit_table(1000, [0, 1, 2])
_EXPONENT_WORDS = np.array(
    [_pack_word(b"\0\0\0e%+03d " % n if abs(n) < 100 else b"") for n in _EXPONENTS]
)
_LONG_EXPONENT_WORDS = np.array([_pack_word(b"\0\0e%+04d " % n) for n in _EXPONENTS])
_EXACT_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(23)])
_PRECHECK_ROW_COUNT = 16


def format_scientific(*tables: Floats) -> NDArray[np.uint8]:
    """Format `tables` (rows, columns) side by side as ``%15.6e `` lines: (rows, characters)."""
    row_count, column_count = len(tables[0]), sum(table.shape[1] for table in tables)
    lines = np.empty((row_count, _FIELD_BYTES * column_count + 1), np.uint8)
    lines[:, -1] = _NEWLINE
    words = lines[:, :-1].view(_WORD_DTYPE)
    rows_per_block = max(1, _SCIENTIFIC_BLOCK_SIZE // column_count)
    for start in range(0, row_count, rows_per_block):
        block = slice(start, start + rows_per_block)
        values = np.empty((len(words[block]), column_count))
        np.concatenate([table[block] for table in tables], axis=1, out=values)
        heads, tails = _encode_fields(values.ravel())
        words[block, 0::2] = heads.reshape(-1, column_count)
        words[block, 1::2] = tails.reshape(-1, column_count)
    return lines


def _encode_fields(values: Floats) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    magnitudes = np.abs(values)
    with np.errstate(invalid="ignore", over="ignore"):  # non-finite values use the fallback
        biased_logs = np.log10(magnitudes + (magnitudes == 0))
        biased_logs += _MAX_EXPONENT
        exponent_indices = biased_logs.astype(np.intp)
        scaled_values = magnitudes * _SCALES.take(exponent_indices, mode="clip")
        rounded_values = np.rint(scaled_values)
        mantissas = rounded_values.astype(np.int32)
        is_exact = np.abs(scaled_values - rounded_values) < _TIE_THRESHOLD
        is_exact &= (scaled_values >= 999_999.99) | (magnitudes == 0)
        is_exact &= (rounded_values <= 1e7) & (biased_logs >= 0) & (biased_logs < 2 * _MAX_EXPONENT)
    carry_indices = np.flatnonzero(mantissas == 10_000_000)
    mantissas[carry_indices] = 1_000_000
    exponent_indices[carry_indices] += 1

    head_indices = mantissas // 1000
    mantissas -= head_indices * 1000
    head_indices += np.signbit(values) * np.int32(10_000)
    heads = _HEAD_WORDS.take(head_indices, mode="clip")
    tails = _TAIL_WORDS.take(mantissas, mode="clip")
    exponent_words = _EXPONENT_WORDS.take(exponent_indices, mode="clip")

    indices = np.flatnonzero(exponent_words == 0)  # a third exponent digit shifts the field left
    long_exponent_words = _LONG_EXPONENT_WORDS.take(exponent_indices[indices], mode="clip")
    heads[indices] = heads[indices] >> 8 | tails[indices] << 56
    tails[indices] = tails[indices] >> 8 | long_exponent_words
    tails |= exponent_words

    indices = np.flatnonzero(~is_exact)  # fall back to Python's formatting
    words = np.frombuffer(b"%15.6e " * len(indices) % tuple(values[indices].tolist()), _WORD_DTYPE)
    heads[indices], tails[indices] = words[0::2], words[1::2]
    return heads, tails


def format_labelled_rows(inputs: Floats, class_indices: Integers, class_count: int) -> bytes:
    """Format `inputs` (rows, inputs) losslessly, with `class_count` labels from `class_indices`.

    The labels are one-hot. Every field ends with one space, since the C++ tool counts the spaces.
    """
    row_count, input_count = inputs.shape
    labels = np.full((row_count, 2 * class_count + 1), _SPACE, np.uint8)
    labels[:, 0:-1:2] = _ZERO
    labels[np.arange(row_count), 2 * class_indices] = ord("1")
    labels[:, -1] = _NEWLINE
    if not (_has_seven_digits(inputs[:_PRECHECK_ROW_COUNT]) and _has_seven_digits(inputs)):
        suffixes = labels.view(f"S{labels.shape[1]}").ravel().tolist()
        template: bytes = (b"%r " * input_count).join([b"", *suffixes])  # shortest round-trip text
        return template % tuple(inputs.ravel().tolist())
    lines = np.hstack([format_scientific(inputs)[:, :-1], labels])
    keep_mask = lines != _SPACE
    keep_mask[:, 1:] |= keep_mask[:, :-1]  # one space after each number
    return bytes(lines[keep_mask].data)


def _has_seven_digits(inputs: Floats) -> bool:
    """Return whether all `inputs` are guaranteed to round-trip through ``%e``.

    An integer divided by an exact power of ten rounds as the parsed text does (Clinger, PLDI 1990).
    """
    magnitudes = np.abs(inputs)
    decimal_counts = 6 - np.floor(np.log10(magnitudes + (magnitudes == 0))).astype(np.intp)
    scales = _EXACT_POWERS_OF_TEN.take(decimal_counts, mode="clip")
    mantissas = np.rint(magnitudes * scales)
    return bool(((mantissas / scales == magnitudes) & (mantissas <= 1e7)).all())


def format_fixed(table: Floats | Integers, decimals: int) -> NDArray[np.uint8]:
    """Format `table` (rows, columns) with `decimals` decimals, as text (rows, characters).

    All fields have one width and a leading space. Overflow of 64 bits selects `format_exponential`.
    """
    row_count, column_count = table.shape
    minimum = float(table.min(initial=0))
    scaled_maximum = max(float(table.max(initial=0)), -minimum) * 10**decimals
    if not scaled_maximum < 2**64:
        return format_exponential(table)
    dtype = np.uint32 if round(scaled_maximum) < 2**32 else np.uint64
    digit_count = max(len(str(round(scaled_maximum))), decimals + 1) + (minimum < 0)  # with a sign
    width = 1 + digit_count + (decimals > 0)
    text = np.empty((row_count * column_count, width), np.uint8)
    rows_per_block = max(1, _FIXED_BLOCK_SIZE // column_count)
    for start in range(0, row_count, rows_per_block):
        values = np.rint(table[start : start + rows_per_block].ravel().astype(float) * 10**decimals)
        dividends = np.abs(values).astype(dtype)
        characters = np.full((width, len(values)), _SPACE, np.uint8)
        is_sign_pending = values < 0
        for power in range(digit_count):
            position = width - 1 - power - (0 < decimals <= power)
            quotients = dividends // 10
            characters[position] = dividends - quotients * 10 + _ZERO
            if power > decimals:  # without branching, turn a leading "0" into " " (-16) or "-" (-3)
                is_padding = dividends == 0
                characters[position] -= is_padding * (np.uint8(16) - is_sign_pending * np.uint8(13))
                is_sign_pending &= ~is_padding
            dividends = quotients
        if decimals:
            characters[-1 - decimals] = ord(".")
        text[start * column_count : start * column_count + len(values)] = characters.T
    return text.reshape(row_count, column_count * width)


def format_exponential(table: Floats | Integers) -> NDArray[np.uint8]:
    """Format `table` (rows, columns) with ``%e`` and all 17 digits, as text (rows, characters)."""
    text = b"%25.16e" * table.size % tuple(table.ravel().tolist())
    return np.frombuffer(text, np.uint8).reshape(len(table), 25 * table.shape[1])


def join_columns(*columns: NDArray[np.uint8]) -> bytes:
    """Concatenate the text `columns`, each (rows, characters), into newline-terminated lines."""
    newlines = np.full((len(columns[0]), 1), _NEWLINE, np.uint8)
    return np.concatenate([*columns, newlines], axis=1).tobytes()


def get_max_line_length(text: bytes) -> int:
    """Return the length of the longest complete line of `text` in bytes, without its newline."""
    line_ends = np.flatnonzero(np.frombuffer(text, np.uint8) == _NEWLINE)
    return int(np.diff(line_ends, prepend=-1).max(initial=1)) - 1


# The parser reads each field through the 16 bytes that end with it. The first four hold its sign.
_SCIENTIFIC_ROW = re.compile(r"((?:-?\d\.\d{6}e[-+]\d\d[ \t]+)+)(?:\d[ \t]+)*", re.ASCII)
_MIN_FIELD = np.frombuffer(b"\0" * 4 + b"0.000000e+00", np.uint8)
_MAX_FIELD = np.frombuffer(b"\xff" * 4 + b"9.999999e-99", np.uint8)
_BYTE_MINIMA = np.tile(_MIN_FIELD, (_PARSER_BLOCK_SIZE, 1))
_BYTE_RANGES = np.tile(_MAX_FIELD - _MIN_FIELD, (_PARSER_BLOCK_SIZE, 1))
# Mantissas are below 2**24, so float32 is exact. The index of e+05 is 5, and that of e-05 is 205.
_MANTISSA_WEIGHTS = np.array([0, 0, 0, 0, 1e6, 0, 1e5, 1e4, 1e3, 100, 10, 1, 0, 0, 0, 0], "f4")
_EXPONENT_WEIGHTS = np.array([0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 100, 10, 1], "f4")
# Powers of ten are exact up to 1e22, so one multiplication or division by them rounds correctly
# (Clinger, PLDI 1990). Other exponents have the factor NaN, which selects the fallback.
_FACTORS, _DIVISORS = np.full(300, np.nan), np.ones(300)
for _exponent in range(-16, 29):
    _index = _exponent if _exponent >= 0 else 200 - _exponent
    _FACTORS[_index], _DIVISORS[_index] = 10 ** max(_exponent - 6, 0), 10 ** max(6 - _exponent, 0)


def count_scientific_columns(row: str) -> int:
    """Count the leading ``%e`` fields of `row`, or return 0 unless only single digits follow."""
    match = _SCIENTIFIC_ROW.fullmatch(row + " ")
    return len(match[1].split()) if match else 0


def parse_scientific_rows(text: bytes, column_count: int, scientific_count: int) -> Floats | None:
    """Parse rows of ``%e`` fields and one-digit labels, twice as fast as `numpy.loadtxt`.

    Args:
        text: Complete lines.
        column_count, scientific_count: The number of all fields, and of leading ``%e`` fields.

    Returns:
        Shape (rows, column_count), bit-identical to `numpy.loadtxt`, or None for any other layout.
    """
    if b"\0" in text:  # a crash can leave NUL bytes, which must not count as whitespace
        return None
    buffer = b"".join([b" " * _FIELD_BYTES, text, b"" if text.endswith(b"\n") else b"\n"])
    characters = np.frombuffer(buffer, np.uint8)
    field_mask = characters > _SPACE
    field_ends: Integers = np.flatnonzero(field_mask[:-1] > field_mask[1:])
    line_ends = np.flatnonzero(characters == _NEWLINE)
    if len(field_ends) != len(line_ends) * column_count:
        return None
    field_ends = field_ends.reshape(-1, column_count)
    if (field_ends[:, -1] > line_ends).any() or (field_ends[1:, 0] < line_ends[:-1]).any():
        return None

    digit_ends = np.ascontiguousarray(field_ends[:, scientific_count:])
    digits = characters.take(digit_ends) - np.uint8(_ZERO)
    if (digits > 9).any() or field_mask.take(digit_ends - 1).any():
        return None

    windows = np.ndarray((len(buffer) - _FIELD_BYTES + 1,), f"V{_FIELD_BYTES}", buffer, 0, (1,))
    window_indices: Integers = (field_ends[:, :scientific_count] - (_FIELD_BYTES - 1)).ravel()
    values = np.empty(len(window_indices))
    for start in range(0, len(values), _PARSER_BLOCK_SIZE):
        block = slice(start, start + _PARSER_BLOCK_SIZE)
        fields = windows[window_indices[block]].view(np.uint8).reshape(-1, _FIELD_BYTES)
        if not _decode_fields(fields, values[block]):
            return None
    return np.concatenate([values.reshape(-1, scientific_count), digits], axis=1)


def _decode_fields(fields: NDArray[np.uint8], out: Floats) -> bool:
    """Write the values of `fields` (fields, 16) to `out`. Return False if any is malformed."""
    digits = fields - _BYTE_MINIMA[: len(fields)]
    is_negative = fields[:, 3] == _MINUS
    separators = np.where(is_negative, fields[:, 2], fields[:, 3])
    if (digits > _BYTE_RANGES[: len(fields)]).any() or separators.max() > _SPACE:
        return False
    float_digits = digits.astype(np.float32)
    mantissas = float_digits @ _MANTISSA_WEIGHTS
    exponent_indices = (float_digits @ _EXPONENT_WEIGHTS).astype(np.intp)
    mantissas *= 1 - 2 * is_negative.view(np.int8)
    np.multiply(mantissas, _FACTORS.take(exponent_indices), out=out)
    out /= _DIVISORS.take(exponent_indices)
    if len(indices := np.flatnonzero(np.isnan(out))):
        if (fields[indices, 13] == ord(",")).any():  # in ASCII, "," lies between "+" and "-"
            return False
        magnitudes = np.ascontiguousarray(fields[indices, 4:]).view("S12").ravel().astype(float)
        out[indices] = np.where(is_negative[indices], -magnitudes, magnitudes)
    return True
