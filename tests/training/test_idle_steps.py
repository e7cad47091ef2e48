import pytest

from verl_brorl.training.driver.step_log import explain_idle_steps


@pytest.mark.parametrize(
    ("metrics", "share", "cure"),
    [
        ({"rollout/unfinished_share": 0.9, "groups/all_wrong": 1}, "90%", "data.max_response_length"),
        ({"groups/all_right": 0.75, "groups/all_wrong": 0.25}, "75%", "harder prompts"),
    ],
)
def test_the_likely_cause_of_idle_steps(metrics, share, cure):
    message = explain_idle_steps([{f"brorl/{name}": value for name, value in metrics.items()}])
    assert share in message
    assert cure in message
