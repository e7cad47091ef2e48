"""Which rows a launch tries on a cluster's nodes. tests/e2e/test_layouts.py has real nodes."""

from types import SimpleNamespace

import datasets
import pytest

from support.launcher import SUPPORT
from verl_brorl.config import scoring

pytestmark = pytest.mark.costly

CODE = '{"inputs": [""], "outputs": ["1"]}'
PUZZLES = ['{"gym_task": "chain_sum"}', '{"gym_task": "simple_integration"}']
SCORERS = f"reward.custom_reward_function.reward_kwargs.scorers.own={SUPPORT}/reward.py:compute_score"


@pytest.mark.parametrize(("flags", "tried"), [([], [CODE, *PUZZLES]), ([SCORERS], ["1", CODE, *PUZZLES])])
def test_one_row_for_each_tool_is_tried_on_the_nodes_that_can_score(recipe_with, monkeypatch, flags, tried):
    nodes = [{"Alive": True, "Resources": {"CPU": 1}}] * 2
    others = [{"Alive": False, "Resources": {"CPU": 1}}, {"Alive": True, "Resources": {"memory": 1}}]
    golds, seen = [], []

    def run_on_nodes(given, function):
        refusal = function()
        seen.append((given, golds[-1]))
        return [refusal] * len(given)

    monkeypatch.setattr(
        "verl_brorl.config.nodes.ray", SimpleNamespace(is_initialized=lambda: True, nodes=lambda: nodes + others)
    )
    monkeypatch.setattr(scoring, "require_scorable", lambda source, gold, **_: golds.append(gold))
    monkeypatch.setattr(scoring, "run_on_nodes", run_on_nodes)
    rows = [{"data_source": "mixed", "reward_model": {"ground_truth": gold}} for gold in ["1", CODE, *PUZZLES] * 2]
    table = datasets.Dataset.from_list(rows)
    scoring.require_scorable_rows(recipe_with("grpo", *flags), [SimpleNamespace(dataframe=table)] * 2)
    assert seen == [(nodes, gold) for gold in tried]
