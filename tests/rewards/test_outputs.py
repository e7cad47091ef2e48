"""Model-labelled outputs. The comparison runs no program, so it needs no sandbox."""

import pytest

from verl_brorl.rewards.sandbox.inside.outputs import Printouts, same_value


def passes(inputs, outputs, printed):
    printouts = Printouts(inputs, outputs)
    return all(printouts.match(text, number) for number, text in enumerate(printed))


@pytest.mark.parametrize(
    ("inputs", "outputs", "wrong"),
    [
        ([" a\n", " b c\n"], ["a\n", "b c\n"], [" a\n", " b c\n"]),
        (["a \n", "b  \n"], ["a\n", "b\n"], ["a \n", "b  \n"]),
        (["3\na\n", "2\nb\n"], ["a  \n", "b \n"], ["a\n", "b\n"]),
        (["a\n\nb\n", "c\n\n\nd\n"], ["a\nb\n", "c\nd\n"], ["a\n\nb\n", "c\n\n\nd\n"]),
        (["1 2\n", "30 40\n"], ["   3\n", "  70\n"], ["3\n", "70\n"]),
        (["1 2\n", "30 40\n"], ["2\t1\n", "40\t30\n"], ["2 1\n", "40 30\n"]),
        (["a   b\n", "  c\n"], ["A B\n", "C\n"], ["A B\n", "  C\n"]),
    ],
)
def test_spaces_count_where_the_tests_show_that_they_are_the_task(inputs, outputs, wrong):
    assert (passes(inputs, outputs, [text[:-1] for text in outputs]), passes(inputs, outputs, wrong)) == (True, False)


def test_other_spaces_do_not():
    assert passes(["2 1\n", "4 3\n"], ["1 2\n", " 3 4 \n"], ["1  2 \n\n", "3 4"])


@pytest.mark.parametrize(
    ("expected", "printed", "right"),
    [
        ("1000000000.5", "1000000000", False),
        ("1000000000.500000", "1000000000.000000", False),
        ("500000000000000000.5", "500000000000000000.000000", False),
        ("1000000000.333333", "1000000000.000000", False),
        ("1000000000.500000", "1000000000.500004", True),
        ("1414213562.373095", "1414213562.37", True),
        ("499999999999999936.000000000", "5e+17", True),
        ("1.10", "1.1", False),
        ("1.1", "1.10", False),
        ("2.50", "2.500000", False),
        ("3.0", "3", False),
        ("01.500000", "1.5", False),
        ("007", "7.0", False),
        ("0.142857142857142857142857", "0.142857142857142849212693", False),
        ("0.500000", "0.5", True),
        ("2.5", "2.500000000", True),
        ("0.3", "0.30000000000000004", True),
    ],
)
def test_a_decimal_is_rounded_only_where_its_digits_are_not_the_answer(expected, printed, right):
    assert passes(["x"], [expected], [printed]) == right


def test_other_tests_show_whether_places_are_free():
    assert passes(["1", "2"], ["0.3333333333", "2.0"], ["0.333333", "2"])
    assert not passes(["3 8", "3 9"], ["0.33333333", "0.333333333"], ["0.3333333333"] * 2)


@pytest.mark.parametrize(
    ("value", "expected", "right"),
    [
        (10**9, 1e9 + 0.5, False),
        (1234567.9, 1234567.89, False),
        (0.1 + 0.2, 0.3, True),
        (12345.678912, 12345.67891, True),
    ],
)
def test_a_returned_number_has_the_same_tolerance(value, expected, right):
    assert same_value([value], [expected]) == right


def test_a_whole_number_may_be_printed_with_a_point_only_where_some_output_has_one():
    assert passes(["1", "2"], ["2.5", "5"], ["2.5", "5.0"])
    assert not passes(["1", "2"], ["2", "5"], ["2", "5.0"])
