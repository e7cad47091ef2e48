"""The parts of `brorl.share_prompts`, each against the plain way. tests/e2e/test_shared_prompts.py trains with it."""

import random
from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from verl.utils.seqlen_balancing import calculate_workload, get_seqlen_balanced_partitions

from verl_brorl.config.prompt_sharing import can_share_prompts, require_sharable_model, saved_tokens
from verl_brorl.config.refusals import check_settings
from verl_brorl.errors import UsageError
from verl_brorl.rehearsal.estimate import ModelSizes, estimate
from verl_brorl.rows import Row
from verl_brorl.training.driver.group_placement import partition_groups
from verl_brorl.training.ranks.packing import Packer
from verl_brorl.training.ranks.shared_attention import Layout, SharedAttention
from verl_brorl.training.ranks.shared_prompts import Segments

ACTOR, ON, CPU = "actor_rollout_ref.actor", "brorl.share_prompts=true", torch.device("cpu")


def draw_rows(rng, groups, most_rows=5, prompt=9, response=9):
    """Each row's length, and its prompt's number and shared tokens, in no order."""
    rows = []
    for number in range(groups):
        shared = rng.randint(0, prompt)
        rows += [(shared + rng.randint(2, response), (number, shared)) for _ in range(rng.randint(1, most_rows))]
    rng.shuffle(rows)
    return zip(*rows, strict=True)


def attention_for(segments, device=CPU):
    attention = SharedAttention()
    attention.layout = Layout(segments.lengths, segments.continuations, device)
    return attention


@pytest.mark.parametrize("seed", range(12))
def test_attention_and_its_gradients_equal_those_of_each_row_alone(seed):
    lengths, prompts = draw_rows(rng := random.Random(seed), 1 + seed % 4, prompt=rng.choice([3, 700]))
    segments, scale = Segments(lengths, prompts), rng.choice([None, 0.7])
    torch.manual_seed(seed)
    inputs = [torch.randn(1, heads, len(segments.sources), 8).double().requires_grad_() for heads in (4, 2, 2)]
    actual = attention_for(segments)(None, *inputs, None, scaling=scale)[0][0, segments.places]
    expected = torch.cat(
        [
            scaled_dot_product_attention(
                *(each[:, :, segments.places[first:end]] for each in inputs),
                is_causal=True,
                scale=scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
            for first, end in pairwise([0, *accumulate(lengths)])
        ]
    )
    weights = torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, weights) for each in (actual, expected)))


def test_the_calls_for_a_gpu_fit_the_shapes_that_torch_declares(monkeypatch):
    """Tensors on the meta device take the GPU's path, and have no values."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    segments = Segments([9, 7, 5], [(0, 4), (0, 4), (1, 2)])
    inputs = [torch.empty(1, heads, 17, 64, device="meta").bfloat16().requires_grad_() for heads in (4, 2, 2)]
    output, _ = attention_for(segments, torch.device("meta"))(None, *inputs, None)
    assert output.shape == (1, 17, 4, 64)
    assert [each.shape for each in torch.autograd.grad(output.sum(), inputs)] == [each.shape for each in inputs]


def small_config(name, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 16, "head_dim": 8, "pad_token_id": None, "initializer_range": 0.3}
    return transformers.AutoConfig.for_model(name, **sizes | options)


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "phi3", "gemma", "glm4", "olmo2"])
def test_a_model_that_is_accepted_gives_each_rows_own_logits(name, recipe_with):
    options = {"qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}}.get(name, {})
    config, (lengths, prompts) = small_config(name, **options), draw_rows(random.Random(1), 3)
    assert can_share_prompts(recipe_with("grpo", "data.max_response_length=64"), config)
    torch.manual_seed(0)
    model, segments = transformers.AutoModelForCausalLM.from_config(config), Segments(lengths, prompts)
    ids = torch.randint(16, (len(segments.sources),))
    positions = torch.cat([torch.arange(length) for length in lengths])[segments.sources]
    with attention_for(segments).used_by(model.config):
        actual = model(ids[None], position_ids=positions[None], use_cache=False).logits[0, segments.places]
    expected = torch.cat([model(row[None]).logits[0] for row in ids[segments.places].split(lengths)])
    assert segments.saved_tokens > 0
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("mistral", {"sliding_window": 512}, "sliding window"),
        ("gpt_oss", {}, "sliding window"),
        ("gemma2", {"sliding_window": 10**6}, "attn_logit_softcapping"),
        ("qwen3_next", {}, "recurrent"),
        ("falcon_h1", {}, "recurrent"),
        ("nemotron_h", {}, "recurrent"),
        ("bloom", {}, "attention interface"),
        ("deepseek_v3", {}, "kv_lora_rank"),
        ("qwen2_5_vl", {}, "images"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout"),
    ],
)
def test_a_model_whose_attention_is_not_plain_is_refused(name, options, cause, recipe_with):
    config = transformers.AutoConfig.for_model(name, **options)
    require_sharable_model(recipe_with("grpo"), config)
    with pytest.raises(UsageError, match=f"{cause}.*brorl.share_prompts=false"):
        require_sharable_model(recipe_with("grpo", ON), config)


@pytest.mark.parametrize(
    ("recipe", "flags", "cause"),
    [
        ("[grpo,megatron]", [], "strategy=megatron"),
        ("grpo", [f"{ACTOR}.ulysses_sequence_parallel_size=2"], "sequence_parallel_size"),
        ("grpo", [f"{ACTOR}.policy_loss.loss_mode=clip_cov"], "cut into micro-batches"),
        ("grpo", ["algorithm.adv_estimator=remax"], "padded stages"),
        ("grpo", [f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp32"], "16 bits"),
        ("grpo", [f"{ACTOR}.use_dynamic_bsz=false", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"], "size_per_gpu=1"),
        ("grpo", ["trainer.device=npu"], "npu"),
    ],
)
def test_settings_that_cannot_share_are_refused(recipe, flags, cause, recipe_with):
    check_settings(recipe_with("grpo", ON))
    with pytest.raises(UsageError, match=f"{cause}.*brorl.share_prompts=false"):
        check_settings(recipe_with(recipe, ON, *flags))


def computed(lengths, prompts, part):
    return len(Segments([lengths[row] for row in part], [prompts[row] for row in part]).sources)


@pytest.mark.parametrize("seed", range(30))
def test_micro_batches_hold_each_row_once_within_the_limit_after_sharing(seed):
    rng = random.Random(seed)
    lengths, prompts = draw_rows(rng, rng.randint(1, 8), rng.choice([2, 30]), rng.choice([5, 80]), 40)
    packer = Packer(lengths, limit := rng.choice([120, 400]), prompts)
    assert packer.min_count <= Packer(lengths, limit).min_count
    for count in {packer.min_count, rng.randint(packer.min_count, len(lengths)), len(lengths)}:
        parts = packer.pack(count)
        assert (len(parts), sorted(row for part in parts for row in part)) == (count, list(range(len(lengths))))
        assert max(computed(lengths, prompts, part) for part in parts) <= limit


def test_a_group_of_512_spans_the_fewest_micro_batches_as_the_advice_expects(recipe_with):
    lengths, prompts = [1000] * 512, [(0, 899)] * 512
    packer = Packer(lengths, 8192, prompts)
    tokens = sum(computed(lengths, prompts, part) for part in packer.pack(packer.min_count))
    assert (packer.min_count, tokens) == (8, 8 * 899 + 512 * 101)
    config = recipe_with("brorl", f"{ACTOR}.ppo_max_token_len_per_gpu=8192")
    assert saved_tokens(config, 900, [100] * 512) == sum(lengths) - tokens


def test_the_rehearsals_estimate_counts_what_sharing_spares(recipe_with):
    config = recipe_with("grpo", "actor_rollout_ref.rollout.n=8", "data.max_response_length=100")
    needs = estimate(config, ModelSizes(10**6, 0, 2, 8, 8, 100, 8), prompt_tokens=900)
    assert needs.spared_by_sharing == pytest.approx(7 * 899 / 8000)


def group(uid, prompt, responses):
    return [Row(str(uid), number, 0, prompt, length, length, 2, 0, 0, 0) for number, length in enumerate(responses)]


def work(rows):
    prompts = {row.uid: row.prompt_len - 1 for row in rows}
    own = sum(calculate_workload(row.seq_len) - calculate_workload(row.prompt_len - 1) for row in rows)
    return own + sum(map(calculate_workload, prompts.values()))


@pytest.mark.parametrize(
    ("groups", "n", "prompt", "ranks"), [(64, 8, 2000, 8), (16, 512, 200, 64), (37, 5, 4000, 5), (3, 16, 3000, 8)]
)
def test_ranks_get_equal_rows_and_the_busiest_has_no_more_work_than_in_order_or_by_length(groups, n, prompt, ranks):
    rng, rows = random.Random(0), []
    for uid in range(groups):
        typical = rng.lognormvariate(6, 0.8)
        rows += group(uid, rng.randint(prompt // 2, prompt), [int(typical * rng.uniform(0.5, 2)) for _ in range(n)])
    partitions = partition_groups(rows, ranks)
    assert sorted(index for each in partitions for index in each) == list(range(len(rows)))
    assert {len(each) for each in partitions} == {len(rows) // ranks}
    in_order = np.arange(len(rows)).reshape(ranks, -1)
    by_length = get_seqlen_balanced_partitions([calculate_workload(row.seq_len) for row in rows], ranks, True)
    ours, *others = (max(work([rows[at] for at in each]) for each in way) for way in (partitions, in_order, by_length))
    assert ours < 1.02 * min(others)


def test_equal_groups_stay_whole_on_a_rank():
    rows = [row for uid in range(8) for row in group(uid, 500, [50] * 8)]
    assert [len({rows[index].uid for index in each}) for each in partition_groups(rows, 4)] == [2] * 4
