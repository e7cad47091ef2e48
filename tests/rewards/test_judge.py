"""What the judge spends on a long output. A stand-in gives it the text, so no program runs."""

import json
import tracemalloc
from types import SimpleNamespace

import pytest

from verl_brorl.rewards.sandbox.inside.judge import judge

N = 200_000


@pytest.mark.parametrize(
    ("printed", "expected", "passed"),
    [
        pytest.param("1\n" * N, "1", 0, id="too many lines"),
        pytest.param("12\r" * N, "12", 0, id="other line ends"),
        pytest.param("12 " * N, "12", 0, id="too many words"),
        pytest.param("1\n" + "  \n" * N, "1", 1, id="blank lines"),
        pytest.param("1", "1\n" * N, 0, id="too few lines"),
        pytest.param("12 \r\n" * (N // 4), "12\n" * (N // 4), 1, id="right"),
        pytest.param("12\n" * (N // 4) + "2", "12\n" * (N // 4) + "1", 0, id="wrong at the end"),
        pytest.param(" #\n" + "##\n" * (N // 4), "  #\n" + "##\n" * (N // 4), 0, id="a drawing"),
    ],
)
def test_it_needs_little_more_memory_than_the_texts(printed, expected, passed):
    program = SimpleNamespace(run=lambda _: printed, begin_test=int, stop=int, calls=0, time_outs=0)
    job = {"tests": json.dumps({"inputs": [""], "outputs": [expected]}), "tests_imports": "", "all_tests": False}
    tracemalloc.start()
    try:
        assert judge(program, job)["passed"] == passed
        assert tracemalloc.get_traced_memory()[1] < 3 * (len(printed) + len(expected))
    finally:
        tracemalloc.stop()
