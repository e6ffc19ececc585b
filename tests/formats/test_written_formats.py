"""The vectorised number formatter, and the weights and cost files."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import DATA_DIRECTORY

from nn_class.activations import Activation
from nn_class.errors import UserError
from nn_class.formats.logs import CostWriter, read_costs
from nn_class.formats.numbers import format_scientific
from nn_class.formats.weights import format_weights, read_weights
from nn_class.network import Network

WEIGHTS_TEXT = (DATA_DIRECTORY / "cases" / "tiny-probabilities" / "weights_old.dat").read_bytes()


def assert_matches_python_format(table):
    expected = ["".join(f"{value:15.6e} " for value in row) for row in table.tolist()]
    assert format_scientific(table).tobytes().decode().splitlines() == expected


def add_adjacent_floats(values):
    values = np.array(values)
    return np.stack([values, -values, np.nextafter(values, 0), np.nextafter(values, np.inf)], 1)


@given(arrays(float, st.tuples(st.integers(0, 6), st.integers(1, 6))))
def test_scientific_format_matches_python_for_any_float(table):
    assert_matches_python_format(table)


@given(st.lists(st.tuples(st.integers(10**6, 10**7 - 1), st.integers(-320, 300)), min_size=1))
def test_scientific_format_matches_python_near_ties(numbers):
    assert_matches_python_format(
        add_adjacent_floats([float(f"{mantissa}.5e{exponent}") for mantissa, exponent in numbers])
    )


def test_exact_ties_round_to_even():
    assert_matches_python_format(
        add_adjacent_floats([1234566.5, 1234567.5, 12345665.0, 0.12890625])
    )


def test_scientific_format_matches_python_at_zero_and_exponent_boundaries():
    mantissas = ("1", "9.9999995", "9.9999994", "9.99999999", "1.0000005")
    values = [
        float(f"{mantissa}e{exponent}") for mantissa in mantissas for exponent in range(-324, 308)
    ]
    assert_matches_python_format(add_adjacent_floats([0.0, *values]))


def test_scientific_format_matches_python_for_random_bits():
    assert_matches_python_format(
        np.frombuffer(np.random.default_rng(0).bytes(480_000)).reshape(-1, 6)
    )


@pytest.fixture(scope="module")
def parse_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "weights.dat"

    def parse_bytes(content):
        path.write_bytes(content)
        return read_weights(path)

    return parse_bytes


@given(
    st.data(),
    st.lists(st.integers(1, 4), min_size=2, max_size=5),
    st.sampled_from([0, 1, "manual"]),
)
def test_weights_round_trip(parse_weights, data, sizes, variant):
    def draw_array(*shape, minimum=-1e300):
        return data.draw(arrays(float, shape, elements=st.floats(minimum, 1e300)))

    layers = tuple(draw_array(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(sizes))
    scaling_count = sizes[0] + sizes[-1]
    network = Network(
        layers,
        draw_array(scaling_count),
        draw_array(scaling_count, minimum=1e-9),
        Activation(variant == 1),
        7,
    )
    restored_network = parse_weights(format_weights(network, variant == "manual"))
    assert (restored_network.sizes, restored_network.activation, restored_network.iterations) == (
        tuple(sizes),
        variant == 1,
        7,
    )
    for name in ("translation", "stretch"):
        np.testing.assert_allclose(
            getattr(restored_network, name), getattr(network, name), rtol=5e-7
        )
    for actual, expected in zip(
        restored_network.layers, network.round_to_file_precision().layers, strict=True
    ):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize(
    "content",
    [
        WEIGHTS_TEXT.replace(b"\n", b"\r\n"),
        b"\xef\xbb\xbf" + WEIGHTS_TEXT,
        WEIGHTS_TEXT.strip(),
        WEIGHTS_TEXT.replace(b"e", b"D"),
    ],
    ids=["windows", "byte-order mark", "stripped", "fortran"],
)
def test_weights_reader_accepts_text_variants(parse_weights, content):
    assert format_weights(parse_weights(content)) == WEIGHTS_TEXT


def test_weights_truncated_at_any_byte_are_rejected(parse_weights):
    for length in range(len(WEIGHTS_TEXT.rstrip())):
        with pytest.raises(UserError, match=r"truncated|empty"):
            parse_weights(WEIGHTS_TEXT[:length])


@pytest.mark.parametrize(
    ("content", "line", "substring"),
    [
        (WEIGHTS_TEXT + b"1.0\n", 22, "more values"),
        (WEIGHTS_TEXT.replace(b"1.420177e+01", b"-nan"), 7, "not a finite number"),
        (WEIGHTS_TEXT.replace(b"3 \n1\n", b"3 \n2\n"), 3, "activation"),
        (WEIGHTS_TEXT.replace(b"1.000000e+00", b"0"), 4, "stretch. must not be 0"),
        (b"1000000000\n", 1, "hidden layers"),
        (b"2\n10000 10000 10000 5\n", 2, "exceeds the limit"),
    ],
    ids=range(6),
)
def test_weights_errors_report_line_number(parse_weights, content, line, substring):
    with pytest.raises(UserError, match=substring) as exc_info:
        parse_weights(content)
    assert exc_info.value.line == line


@given(st.lists(st.floats(0, 1e200), min_size=1, max_size=4))
def test_costs_round_trip(tmp_path_factory, costs):
    path = tmp_path_factory.getbasetemp() / "cost.dat"
    writer = CostWriter(path, 0)
    for iteration, cost in enumerate(costs, 999_998):
        writer.write_row(iteration, cost)
    assert read_costs(path) == [
        (iteration, float(f"{cost:e}")) for iteration, cost in enumerate(costs, 999_998)
    ]
