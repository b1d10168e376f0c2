"""Sizes that only a run can tell."""

from hypothesis import given
from hypothesis import strategies as st

from autosched.workloads.ranges import TUNED_PLACES, Dimension, Size, largest, quotient, smallest

DIMENSIONS = [Dimension("batch", 1, 8), Dimension("length", 1, 512), Dimension("past", 0, 100)]
BATCH, LENGTH, PAST = map(Size.of, DIMENSIONS)

sizes = st.recursive(
    st.sampled_from([BATCH, LENGTH, PAST]) | st.integers(-3, 5),
    lambda parts: st.builds(
        lambda a, b, adds: a + b if adds else a * b, parts, parts, st.booleans()
    ),
    max_leaves=6,
)
values = st.fixed_dictionaries({d: st.integers(d.low, d.high) for d in DIMENSIONS})


def value_of(size, chosen):
    return size.given(chosen) if isinstance(size, Size) else size


@given(sizes, sizes, values)
def test_arithmetic_agrees_with_that_of_integers(first, second, chosen):
    a, b = value_of(first, chosen), value_of(second, chosen)
    assert value_of(first * second - first, chosen) == a * b - a
    assert smallest(first) <= a <= largest(first)


@given(sizes, sizes)
def test_a_product_divides_by_its_factor(first, second):
    assert quotient(first * second, second) == (first if second != 0 else None)


def test_what_does_not_divide_at_every_size_has_no_quotient():
    assert quotient(LENGTH + PAST, LENGTH) is None
    assert quotient(3 * LENGTH, 2) is None
    assert quotient(12, BATCH) is None


def test_sizes_that_cancel_leave_an_integer():
    assert (LENGTH + 3) - LENGTH == 3


def test_the_tuned_sizes_start_at_the_least_that_is_not_empty():
    assert [(BATCH * LENGTH).at(place) for place in TUNED_PLACES] == [1, 24, 111, 540]
    assert PAST.at(0) == 1
