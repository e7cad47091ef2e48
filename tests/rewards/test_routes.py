"""Which scorer, and which sandbox, a row reaches."""

import json
import sys
from types import SimpleNamespace

import pytest

from support.fusion import fusion_service
from verl_brorl.errors import UsageError
from verl_brorl.rewards import compute_score

pytestmark = pytest.mark.costly

TESTS = json.dumps({"inputs": ["1\n", "2\n", "3\n", "4\n"], "outputs": ["1\n", "4\n", "9\n", "16\n"]})
SQUARE, ECHO = "```python\nprint(int(input()) ** 2)\n```", "```python\nprint(input())\n```"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the judge needs Linux")


@pytest.fixture
def service():
    with fusion_service() as service:
        yield service


@pytest.mark.parametrize(
    ("returned", "acc"), [(0.25, 0), (1, 1), (2.0, 1), ({"score": 0.9}, 0), ({"score": 0.5, "acc": 1}, 1)]
)
def test_a_routed_score_is_right_from_1_on_unless_the_scorer_says(returned, acc):
    assert compute_score("x", "", "", scorers={"x": lambda **_: returned})["acc"] == acc


def test_routed_sources_must_end_their_thinking_too():
    options = {"scorers": {"x": lambda **_: 1}, "require_think_end": True}
    assert [compute_score("x", text, "", **options)["score"] for text in ("a", "</think>a")] == [0, 1]


@pytest.mark.parametrize(
    ("gold", "routes"),
    [
        (TESTS, {"x": "math"}),
        ('[{"input": "1", "output": "1"}]', None),
        ("assert f(1) == 1", None),
        ({"tests": 1}, None),
    ],
)
def test_tests_that_reach_the_math_reward_are_an_error(gold, routes):
    with pytest.raises(UsageError, match=r"math reward.*verl-brorl prepare.*reward_kwargs\.scorers.*test_list"):
        compute_score("x", SQUARE, gold, scorers=routes)


@linux_only
def test_the_service_gets_one_request_a_program_whatever_the_source_is_called(service, without_sandbox):
    options = {"sandbox_fusion": {"url": service.url.removesuffix("/run_code")}, "partial_credit": True}
    scores = [compute_score("tacco", response, [TESTS], **options) for response in (SQUARE, ECHO)]
    assert [(each["score"], each["acc"]) for each in scores] == [(1, 1), (0.25, 0)]
    assert len(service.requests) == 2


@linux_only
@pytest.mark.parametrize(
    "fault",
    [
        (200, {"status": "SandboxError", "message": "no space", "run_result": None}),
        (200, {"status": "Failed", "message": "", "run_result": {"status": "TimeLimitExceeded", "stdout": ""}}),
        (200, ["no object"]),
        (500, {}),
    ],
)
def test_a_fault_of_the_service_is_no_score_and_is_not_remembered(service, fault):
    service.faults.append(fault)
    with pytest.raises(UsageError, match="sandbox"):
        compute_score("x", SQUARE, TESTS, sandbox_fusion={"url": service.url})
    service.faults.append((503, {}))  # tried again
    assert compute_score("x", SQUARE, TESTS, sandbox_fusion={"url": service.url})["acc"] == 1


def verls_route(recipe_with, *flags):
    from verl.trainer.ppo.reward import get_custom_reward_fn

    config = recipe_with("brorl", "reward.custom_reward_function.reward_kwargs.scorers.taco=verl", *flags)
    launch_with(config, "taco")
    return get_custom_reward_fn(config)


def test_verls_scorer_uses_the_service_that_verls_key_names(service, recipe_with):
    outcome = verls_route(recipe_with, f"reward.sandbox_fusion.url={service.url}")("taco", ECHO, TESTS)
    assert (outcome["score"], outcome["acc"], len(service.requests)) == (0.25, 0, 4)


def launch_with(config, source):
    import datasets

    from verl_brorl.config.derived import load_settings
    from verl_brorl.config.scoring import copy_settings_to_verl, require_scorable_rows

    table = datasets.Dataset.from_list([{"data_source": source, "reward_model": {"ground_truth": TESTS}}])
    copy_settings_to_verl(config, load_settings(config))
    require_scorable_rows(config, [SimpleNamespace(dataframe=table)])


FUNCTION, URL = "reward.custom_reward_function", "reward.sandbox_fusion.url=http://127.0.0.1:9"


@pytest.mark.parametrize(
    ("flags", "source"),
    [
        ("plugin", "taco"),
        ("plugin reward.reward_manager.name=rate_limited", "apps"),
        (f"plugin {URL}", "numina_olympiads"),
        (f"plugin {URL} {FUNCTION}.path=pkg://verl.utils.reward_score {FUNCTION}.name=default_compute_score", "taco"),
        (f"brorl {FUNCTION}.reward_kwargs.scorers.taco=verl", "taco"),
        (f"brorl {URL} {FUNCTION}.reward_kwargs.scorers.numina_cn_k12=verl", "numina_cn_k12"),
    ],
)
def test_a_launch_that_would_run_the_models_text_unconfined_is_refused(recipe_with, flags, source):
    with pytest.raises(UsageError, match=rf"verl's scorer of {source} .* brorl\.unconfined_code=true"):
        launch_with(recipe_with(*flags.split()), source)
    launch_with(recipe_with(*flags.split(), "brorl.unconfined_code=true"), source)


def test_a_service_confines_verls_scorer_of_code(recipe_with):
    launch_with(recipe_with("plugin", URL), "taco")
    with pytest.raises(UsageError, match="does not know the data_source sums"):
        launch_with(recipe_with("plugin", URL), "sums")


def test_the_reward_itself_runs_nothing_unconfined(tmp_path):
    program = f"```python\nopen({str(tmp_path / 'ran')!r}, 'w')\n```"
    with pytest.raises(UsageError, match="--unconfined-code"):
        compute_score("taco", program, TESTS, scorers={"taco": "verl"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "megabytes"),
    [
        ("", 1024),
        ("reward.sandbox_fusion.memory_limit_mb=3000", 3000),
        (f"{FUNCTION}.reward_kwargs.memory_mb=700", 700),
    ],
)
def test_the_services_memory_limit_is_honoured(service, recipe_with, flags, megabytes):
    launch_with(recipe_with("brorl", f"reward.sandbox_fusion.url={service.url}", *flags.split()), "taco")
    assert json.loads(service.requests[-1]["stdin"])["memory_mb"] == megabytes


def test_a_run_hands_right_at_to_its_scorers(recipe_with):
    from verl_brorl.config.derived import load_settings
    from verl_brorl.config.scoring import copy_settings_to_verl

    copy_settings_to_verl(config := recipe_with("brorl", "brorl.right_at=5"), load_settings(config))
    options = config.reward.custom_reward_function.reward_kwargs
    assert [compute_score("x", "", "", scorers={"x": lambda s=s, **_: s}, **options)["acc"] for s in (4, 5)] == [0, 1]


def test_verls_scorer_of_geo3k_calls_a_right_answer_right_without_the_format():
    def geo3k(solution_str, **_):
        return float(solution_str)

    source = "hiyouga/geometry3k"
    assert compute_score(source, "0.9", "1", scorers={"*": geo3k})["acc"] == 0
    geo3k.__module__ = "verl.utils.reward_score"
    assert [compute_score(source, score, "1", scorers={"*": geo3k})["acc"] for score in ("0.1", "0.9")] == [0, 1]
    assert compute_score(source, "0.9", "1", scorers={"*": geo3k}, right_at=0.95)["acc"] == 0
    assert compute_score("openai/gsm8k", "0.9", "1", scorers={"*": geo3k})["acc"] == 0
