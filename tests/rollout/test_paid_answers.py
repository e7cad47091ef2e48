import string

import pytest

from support import tiny
from verl_brorl.rollout.paid_answers import PaidAnswers, describe_paid_answer
from verl_brorl.rows import TRAIN, Group

SPELLINGS = ["0.5", "1/2", r"\frac12", r"\dfrac{1}{2}", "$0.5$", ".5", "0.50", r"50\%", "2/4", "x=1/2"]


@pytest.mark.parametrize(
    ("response", "golds", "warnings"),
    [
        (r"After {n} tries, \boxed{{1, 2, 3}}", range(20), 1),
        ("print(input())", range(20), 1),
        (r"\boxed{{{n}}}", range(20), 0),
        (r"\boxed{{0.5}}", SPELLINGS, 0),
    ],
)
def test_one_answer_that_earns_many_golds_is_warned_of_once(caplog, response, golds, warnings):
    tokenizer, watcher = tiny.make_tokenizer(string.printable), PaidAnswers()
    for number, gold in enumerate(golds):
        group, ids = Group("uid", TRAIN, 4, "sums", str(number)), tokenizer.encode(response.format(n=number))
        group.outcome.paid_answer = describe_paid_answer(tokenizer, ids, {"reward_model": {"ground_truth": gold}})
        watcher.warn_of_reward_hacking([group])
    assert caplog.text.count("different golds") == warnings
