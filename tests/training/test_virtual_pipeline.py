"""Megatron's virtual pipeline takes micro-batches in whole groups. No count of rows may leave it a broken one."""

import random
from collections import Counter

import pytest
from verl.utils import tensordict_utils as tu
from verl.workers.engine.utils import prepare_micro_batches

from support.driver import make_trainer, memory_queue, train_step
from verl_brorl.config.refusals import check_settings
from verl_brorl.errors import UsageError
from verl_brorl.training.ranks import passes
from verl_brorl.training.ranks.inputs import build_update_batch

A = "actor_rollout_ref"
STOCK_PATH = "algorithm.adv_estimator=reinforce_plus_plus"
GROUP_KEY = f"{A}.actor.megatron.override_transformer_config.microbatch_group_size_per_vp_stage"
# As long as a padding row. No two rows fit it, so verl cannot mend an odd count by packing.
MAX_TOKENS = 128


class Workers:
    """Cut each call into micro-batches with verl's own code, and insist on whole groups as its Megatron engine does."""

    def __init__(self, queue, ranks, group, micro_batches):
        self.queue, self.ranks, self.group, self.micro_batches = queue, ranks, group, micro_batches
        self.world_size = ranks
        self._dispatch_info, self.seen, self.optimiser_steps = {}, {role: Counter() for role in micro_batches}, 0

    def _query_dispatch_info(self, role):
        return list(range(self.ranks))

    def run(self, role, data):
        size = self.micro_batches[role]
        data = data.select("input_ids", *data.keys() & {"micro_batch_size_per_gpu"})
        tu.assign_non_tensor(data, use_dynamic_bsz=size is None, max_token_len_per_gpu=MAX_TOKENS)
        if "micro_batch_size_per_gpu" not in data:
            tu.assign_non_tensor(data, micro_batch_size_per_gpu=size)
        micro_batches, _ = prepare_micro_batches(data, num_batches_divided_by=self.group)
        assert len(micro_batches) % self.group == 0
        assert max(map(len, micro_batches)) <= (size or 1)

    def run_actor_pass(self, work, role="old"):
        def model(data):
            self.run(role, data)
            return tu.get_tensordict(dict.fromkeys(["log_probs", "entropy"], data["input_ids"] * 0.0))

        self.seen[role].update(row.key for row in work.rows)
        return [share.run(model) for share in work.split(self.ranks)]

    def run_reference_pass(self, work):
        return self.run_actor_pass(work, "ref")

    def update_actor(self, work):
        self.seen["update"].update(row.key for row in work.rows)
        data = build_update_batch(work.split(self.ranks)[0])
        size, remainder = divmod(data["mini_batch_size"], self.ranks)
        assert not remainder
        self.optimiser_steps = len(data) / size
        self.run("update", tu.index_select_tensor_dict(data, list(range(size))))
        return {"metrics": {"mfu": 0.0}}


def layout_flags(ranks, pipeline, micro_batches):
    return (
        "algorithm.rollout_correction.rollout_is=null",  # no server wrote these rows
        f"trainer.n_gpus_per_node={ranks * pipeline}",
        f"{A}.actor.megatron.pipeline_model_parallel_size={pipeline}",
        f"{A}.actor.megatron.virtual_pipeline_model_parallel_size=2",
        f"{A}.actor.use_dynamic_bsz={micro_batches['update'] is None}",
        f"{A}.actor.ppo_micro_batch_size_per_gpu={micro_batches['update'] or 'null'}",
        f"{A}.rollout.log_prob_micro_batch_size_per_gpu={micro_batches['old'] or 'null'}",
        f"{A}.ref.log_prob_use_dynamic_bsz={micro_batches['ref'] is None}",
        f"{A}.ref.log_prob_micro_batch_size_per_gpu={micro_batches['ref'] or 'null'}",
    )


def draw_rows(queue, rng, prompts, n, experts):
    """Some are lost."""
    return [
        queue.add(f"g{prompt}_{number}_0", [1] * 64, [2] * rng.randint(1, 64), rng.random(), experts and number == 0)
        for prompt in range(prompts)
        for number in range(n)
        if number < 2 or rng.random() > 0.2
    ]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.costly
def test_any_step_runs_in_whole_groups(recipe_with, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(passes, "ROWS_PER_CALL", rng.choice([3, 7, 256]))
    ranks, pipeline, n, mini_batches = rng.randint(1, 3), rng.randint(2, 3), rng.randint(5, 9), rng.randint(1, 2)
    group, experts, fraction = pipeline + (seed % 4 == 0), rng.random() < 0.5, rng.choice([1, 0.45])
    sizes = {role: rng.randint(1, 3) if seed % 2 else None for role in ("old", "update")}
    sizes["ref"] = rng.choice([None, 1, 4])
    config = recipe_with(
        "[brorl_plus,megatron]" if experts else "[brorl,megatron]",
        *layout_flags(ranks, pipeline, sizes),
        *[f"{GROUP_KEY}={group}"] * (group != pipeline),
        f"data.train_batch_size={3 * mini_batches}",
        f"{A}.actor.ppo_mini_batch_size=3",
        f"{A}.rollout.n={n}",
        f"brorl.train_fraction={fraction}",
    )
    with memory_queue() as queue:
        workers, rows = Workers(queue, ranks, group, sizes), draw_rows(queue, rng, 3 * mini_batches, n, experts)
        update = train_step(make_trainer(config, workers), rows)
    assert workers.optimiser_steps == mini_batches
    assert workers.seen["old"] == workers.seen["ref"] == workers.seen["update"]
    assert set(workers.seen["update"].values()) == {1}
    assert workers.seen["update"].keys() >= {row.key for row in update.sampled if row.weight}


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_rows_that_are_not_drawn_have_left_the_store_before_the_first_pass(recipe_with, micro_batch):
    sizes = dict.fromkeys(("old", "ref", "update"), micro_batch)
    flags = (*layout_flags(3, 2, sizes), "data.train_batch_size=4", f"{A}.actor.ppo_mini_batch_size=2")
    with memory_queue() as queue:
        rows = []
        for uid, size, right in (("easy", 8, 8), ("mixed", 8, 3), ("rescued", 64, 1), ("hopeless", 64, 0)):
            for number in range(size):
                rows.append(queue.add(f"{uid}_{number}_0", [1] * 64, [2] * 9, float(number >= size - right)))
                rows[-1].correct, rows[-1].is_later = rows[-1].score > 0, number >= 8
        workers, stored = Workers(queue, 3, 2, sizes), []
        run = workers.run
        workers.run = lambda *arguments: (stored.append(set(queue.rows)), run(*arguments))
        train_step(make_trainer(recipe_with("[adaptive,megatron]", *flags), workers), rows)
    assert stored[0] == workers.seen["old"].keys() == workers.seen["ref"].keys() == workers.seen["update"].keys()
    assert Counter(key.split("_")[0] for key in stored[0] if not key.startswith("pad")) == {"mixed": 4, "rescued": 3}
    assert workers.optimiser_steps == 2


@pytest.mark.parametrize("ref_micro_batch", [None, 2])
@pytest.mark.parametrize("rows_a_call", [4, 256])
def test_the_stock_path_gets_log_probabilities_for_an_odd_count(recipe_with, monkeypatch, rows_a_call, ref_micro_batch):
    """There verl pads the batch, and to a multiple of the mini-batch only: here to 15 rows a rank."""
    monkeypatch.setattr(passes, "ROWS_PER_CALL", rows_a_call)
    sizes = {"old": None, "ref": ref_micro_batch, "update": None}
    flags = (STOCK_PATH, "data.train_batch_size=6", f"{A}.actor.ppo_mini_batch_size=6", f"{A}.rollout.n=5")
    config = recipe_with("[brorl,megatron]", *layout_flags(2, 2, sizes), *flags)
    with memory_queue() as queue:
        workers = Workers(queue, 2, 2, sizes)
        workers.update_actor = lambda meta: {"metrics": {"mfu": 0.0}}
        train_step(
            make_trainer(config, workers),
            draw_rows(queue, random.Random(0), 6, 5, False),
            ["old_log_prob", "ref_log_prob"],
        )
    assert len(workers.seen["old"]) == len(workers.seen["ref"]) == 30
    for key, row in queue.rows.items():
        response = 1 if key.startswith("pad") else len(row["input_ids"]) - 64
        assert len(row["old_log_probs"]) == len(row["ref_log_prob"]) == response


@pytest.mark.parametrize(
    ("micro_batch", "n", "flags", "refusal"),
    [
        (2, 8, [STOCK_PATH], None),
        (2, 12, [STOCK_PATH], "a multiple of 8"),
        (2, 12, [], None),  # the plugin's own stages pad it
        (2, 12, [STOCK_PATH, f"{A}.actor.megatron.virtual_pipeline_model_parallel_size=null"], None),
        (2, 12, [STOCK_PATH, f"{A}.actor.megatron.tensor_model_parallel_size=2"], None),
        (None, 6, [STOCK_PATH], None),  # verl packs 3 rows into 2 micro-batches
        (None, 2, [STOCK_PATH], "a multiple of 4"),
        (None, 8, [f"{GROUP_KEY}=1"], "microbatch_group_size_per_vp_stage=1"),
    ],
)
def test_what_no_padding_can_mend_is_refused(recipe_with, micro_batch, n, flags, refusal):
    layout = layout_flags(2, 2, dict.fromkeys(["old", "ref", "update"], micro_batch))
    config = recipe_with("[brorl,megatron]", *layout, f"{A}.actor.ppo_mini_batch_size=1", f"{A}.rollout.n={n}", *flags)
    if refusal:
        with pytest.raises(UsageError, match=refusal):
            check_settings(config)
    else:
        check_settings(config)
