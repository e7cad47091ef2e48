"""What a resume takes from the checkpoint and what from the settings, on torch's and verl's own classes."""

import re

import datasets
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torchdata.stateful_dataloader import StatefulDataLoader
from verl.trainer.ppo.utils import create_rl_sampler
from verl.utils.torch_functional import get_cosine_schedule_with_warmup

from verl_brorl.config.paths import make_paths_absolute
from verl_brorl.config.seeds import apply_seed
from verl_brorl.files.migrations import checkpoint_state
from verl_brorl.training.ranks.workers import apply_optimizer_settings, get_optimizer_settings
from verl_brorl.training.state.resuming import Resumption


def scheduled(rate, decay, steps=0):
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))], lr=rate, weight_decay=decay)
    scheduler = get_cosine_schedule_with_warmup(optimizer, num_warmup_steps=4, num_training_steps=20)
    return optimizer, scheduler, [step(optimizer, scheduler) for _ in range(steps)]


def step(optimizer, scheduler):
    settings = optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["weight_decay"]
    optimizer.step()
    scheduler.step()
    return settings


@pytest.mark.parametrize("saved_at", [2, 9])
def test_the_schedule_goes_on_as_if_the_new_settings_had_always_held(saved_at):
    old_optimizer, old_scheduler, _ = scheduled(1e-6, 0.1, saved_at)
    optimizer, scheduler, _ = scheduled(5.7e-6, 0.0)
    configured = get_optimizer_settings(optimizer)
    optimizer.load_state_dict(old_optimizer.state_dict())
    scheduler.load_state_dict(old_scheduler.state_dict())
    apply_optimizer_settings(optimizer, scheduler, configured, saved_at)
    assert [step(optimizer, scheduler) for _ in range(5)] == scheduled(5.7e-6, 0.0, saved_at + 5)[2][saved_at:]


class Prompts(list):
    @property
    def dataframe(self):
        return datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": str(number)}] for number in self]})


def run_on(prompts, batch=2, our_seed=None, **data):
    data = {"prompt_key": "prompt", "shuffle": True, "seed": 1, "dataloader_num_workers": 0} | data
    config = OmegaConf.create({"data": data, "actor_rollout_ref": {"rollout": {"n": 1}}, "brorl": {"seed": our_seed}})
    dataset = Prompts(prompts)
    loader = StatefulDataLoader(dataset, batch, sampler=create_rl_sampler(config.data, dataset), drop_last=True)
    (resumption := Resumption(config, dataset, None)).seed_data_order(loader)
    return resumption, loader


def resume(run, recorded=True):
    """The prompts that a run on 40 drew before its checkpoint, and the rest of the pass of `run`."""
    (earlier, earlier_loader), (resumption, loader) = run_on(range(40)), run
    batches = iter(earlier_loader)
    seen = [number for _ in range(12) for number in next(batches).tolist()]
    loader.load_state_dict(earlier_loader.state_dict())
    rest = resumption.resume_data_iterator(checkpoint_state(earlier.state() if recorded else {}), loader)
    return seen, [number for batch in rest or loader for number in batch.tolist()]


@pytest.mark.parametrize(("batch", "recorded"), [(2, True), (2, False), (1, True), (4, True)])
def test_the_same_data_goes_on_where_it_was(caplog, batch, recorded):
    seen, rest = resume(run_on(range(40), batch), recorded)
    assert sorted(seen + rest) == list(range(40))
    assert not caplog.text


@pytest.mark.parametrize(
    ("prompts", "data", "recorded", "words"),
    [
        (range(10), {}, True, "40 prompts.* 10"),
        (range(10), {}, False, "10 prompts"),
        (range(60), {}, True, "40 prompts.* 60"),
        (range(1, 41), {}, True, "40 prompts.*order"),
        (range(40), {"shuffle": False}, True, "data.shuffle.*True"),
    ],
)
def test_changed_data_gets_a_whole_new_pass(caplog, prompts, data, recorded, words):
    assert sorted(resume(run_on(prompts, **data), recorded)[1]) == list(prompts)
    assert re.search(words, caplog.text)


@pytest.mark.parametrize(("key", "recorded"), [("our_seed", True), ("our_seed", False), ("seed", True)])
def test_each_new_seed_gives_a_continuation_its_own_order(key, recorded):
    first, twin, other = (resume(run_on(range(40), **{key: seed}), recorded)[1] for seed in (2, 2, 3))
    assert first == twin != other
    assert sorted(first) == sorted(other) == list(range(40))


def test_our_seed_is_mixed_into_verls_own_and_keeps_replicas_apart(recipe_with):
    def seeds(*flags):
        apply_seed(config := recipe_with("grpo", *flags))
        return config.actor_rollout_ref.rollout.seed, config.actor_rollout_ref.actor.data_loader_seed, config.data.seed

    assert seeds() == (42, 42, None)
    found = [seeds("brorl.seed=0"), seeds("brorl.seed=1"), seeds("brorl.seed=1", "actor_rollout_ref.rollout.seed=1")]
    assert min(np.diff(sorted(each[0] for each in found))) > 10_000
    assert (found[0][1] != found[1][1] == found[2][1], found[0][2]) == (True, None)


def test_relative_paths_start_from_the_launch_folder_unless_they_are_names(recipe_with, tmp_path):
    (tmp_path / "train.parquet").touch()
    flags = ("data.train_files=[train.parquet,/other.parquet]", "actor_rollout_ref.model.path=Qwen/Qwen3-4B")
    config = recipe_with("brorl", *flags, "trainer.default_local_dir=run")
    assert make_paths_absolute(config, str(tmp_path)) == ["trainer.default_local_dir", "data.train_files"]
    assert config.data.train_files == [f"{tmp_path}/train.parquet", "/other.parquet"]
    assert config.trainer.default_local_dir == f"{tmp_path}/run"
