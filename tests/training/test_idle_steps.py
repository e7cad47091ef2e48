import pytest

from verl_brorl.training.driver.step_log import likely_cause


@pytest.mark.parametrize(
    ("metrics", "cause"),
    [
        ({"rollout/unfinished_share": 0.9, "groups/all_wrong": 1}, "90% of the responses were cut off"),
        ({"groups/all_right": 0.75, "groups/all_wrong": 0.25}, "75% of the groups were all right"),
    ],
)
def test_the_likely_cause_of_idle_steps(metrics, cause):
    assert cause in likely_cause([{f"brorl/{name}": value for name, value in metrics.items()}])
