from types import SimpleNamespace

import pytest

from verl_brorl.config import summary


def launch_summary(config, recipe):
    """With nothing that the recipe has added."""
    command = SimpleNamespace(method=None, recipes=[recipe], our_recipes=[], replaced={}, from_old_keys={})
    return summary.launch_summary(config, command)


def test_the_summary_of_adaptive_with_experts(recipe_with):
    expected = {
        "recipe": ["adaptive", "sync mode", "maxrl"],
        "rollouts": ["N = 8 ", "512 prompts", "no expert", "up to 512 rollouts", "up to 2 right"],
        "learning rate": ["1e-06"],
        "experts": ["1 from the column target", "no right answer", "supervised"],
        "rewards": ["the plugin's", "cut off"],
        "saves": ["30 minutes", "SIGTERM", "SIGUSR1", "at the end"],
    }
    _, *lines = launch_summary(recipe_with("adaptive", "brorl.expert.key=target"), "adaptive").splitlines()
    for line, (label, words) in zip(lines, expected.items(), strict=True):
        assert line.startswith(f"  {label}:")
        assert [word for word in words if word not in line] == []


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("brorl", "N = 512 for each of 128 prompts a step; a group whose acc is all the same is replaced\n"),
        ("brorl", "experts:       none\n"),
        ("brorl actor_rollout_ref.rollout.n=128", "learning rate: 1.41e-06\n"),
        ("brorl brorl.train_fraction=0.5", "50% are trained on"),
        ("brorl brorl.cut_off_is_wrong=true brorl.length_term.weight=0.1", "is wrong; a length term of weight 0.1"),
        ("brorl reward.custom_reward_function.reward_kwargs.scorers.taco=verl", "puzzles; taco goes to verl"),
        ("brorl reward.custom_reward_function.path=mine.py", "rewards:       compute_score in mine.py"),
        ("adaptive", "a prompt with no right answer comes back"),
        ("plugin trainer.save_freq=5 brorl.save_every_min=null", "saves:         every 5 steps, on SIGTERM"),
        ("plugin brorl.save_every_min=null", "saves:         never"),
        ("luffy", "among each group's N, with the loss luffy"),
        ("plugin", "verl's own, chosen by data_source"),
        ("plugin reward.reward_model.enable=true reward.reward_model.model_path=rm", ":       the reward model rm"),
    ],
)
def test_the_summary_follows_the_flags(recipe_with, flags, said):
    assert said in launch_summary(recipe_with(*flags.split()), "any")


@pytest.mark.costly
def test_it_says_what_the_flags_replaced_and_what_the_recipe_added(launched):
    flags = ["+recipe=[brorl,cpu]", "actor_rollout_ref.rollout.n=128", "actor_rollout_ref.actor.optim={lr:5e-7}"]
    flags += ["data.train_batch_size=128", "data.seed=1", "actor_rollout_ref.model.lora_rank=8"]
    _, said = launched(*flags)
    replaced, added = (" ".join(part.split()) for part in said.partition("you replaced:")[2].split("recipe added:"))
    assert replaced == (
        "actor_rollout_ref.rollout.n=128 (the recipe has 512) "
        "actor_rollout_ref.actor.optim.lr=5e-07 (the recipe has 1.41e-06)"
    )
    assert "algorithm: adv_estimator=brorl filter_groups.enable=true" in added
    assert "use_kl_loss=true" in added
    # The user's own, verl's default, the overlay's, and one that LoRA has turned off.
    assert [key for key in ("train_batch_size", "clip_ratio_low", "strategy", "reference_reset") if key in added] == []
    assert "reference:     never reset" in said
