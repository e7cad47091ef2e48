"""The manual lists every setting and metric, its commands compose, and its links lead somewhere."""

import re
import shlex
from dataclasses import asdict

import pytest
from omegaconf import OmegaConf

from support.manual import PAGES, ROOT, undocumented_metrics
from verl_brorl.config.derived import dotted_keys
from verl_brorl.config.settings import Settings

# In place of the manual's <your flags>: the least that stock verl needs to run GRPO.
USERS_OWN = (
    "algorithm.adv_estimator=grpo actor_rollout_ref.actor.use_dynamic_bsz=true actor_rollout_ref.rollout.name=vllm"
    " actor_rollout_ref.rollout.n=5"
)
COMMANDS = [
    command
    for page in PAGES
    for command in re.findall(r"-m verl\.trainer\.main_ppo ([^`#\n]+)", page.read_text().replace("\\\n", " "))
]


def test_every_setting_is_documented():
    manual = (ROOT / "docs/settings.md").read_text()
    assert [key for key in dotted_keys(asdict(Settings())) if f"| `{key}` |" not in manual] == []


def test_every_metric_named_in_the_source_is_documented():
    """Names that are built at run time are checked in every run of tests/e2e."""
    source = "".join(file.read_text() for file in (ROOT / "verl_brorl").rglob("*.py"))
    names = re.findall(r'"(brorl/[\w/@]+)"', source)
    assert len(names) > 10
    assert undocumented_metrics([*names, "brorl/groups/mixed@8", "brorl/groups/new"]) == ["brorl/groups/new"]


@pytest.mark.costly
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: re.search(r"\+\w+=\S+", command)[0])
def test_documented_command_composes(launched, command):
    flags = shlex.split(re.sub("<[^>]*whole[^>]*>", USERS_OWN, re.sub(r'<your data[^>]*>|"\$@"|&$', "", command)))
    assert "will run with" in launched(*flags)[1]


def test_documented_keys_exist(recipe_with):
    config = OmegaConf.to_container(recipe_with("brorl_plus"))
    text = "".join(page.read_text() for page in PAGES)
    keys = set(re.findall(rf"(?<![\w.+/])((?:{'|'.join(config)})(?:\.\w+)+)", text))

    def exists(node, key):
        head, _, rest = key.partition(".")
        return head in node and (not rest or exists(node[head], rest))

    keys.discard("reward_model.ground_truth")  # a dataset column
    assert len(keys) > 50
    assert (
        sorted(key for key in keys if not key.endswith((".md", ".py", ".json", ".sh")) and not exists(config, key))
        == []
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
