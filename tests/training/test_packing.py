"""Our cut of dynamic micro-batches, beside verl's own."""

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack
from verl.utils import tensordict_utils as tu
from verl.utils.seqlen_balancing import rearrange_micro_batches

from verl_brorl.config.derived import loss_sums_over_rows
from verl_brorl.training.ranks import packing
from verl_brorl.training.ranks.slicing import Slicer, batch_options

LIMIT = 4000
SHAPES = {
    "long tail": lambda rng, mean, rows: rng.lognormal(np.log(mean), 0.8, rows),
    "similar": lambda rng, mean, rows: rng.normal(mean, mean / 10, rows),
    "often cut off": lambda rng, mean, rows: rng.lognormal(np.log(mean), 0.8, rows).clip(max=1.3 * mean),
}


def jagged(rows):
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def draw(shape, seed):
    rng = np.random.default_rng(seed)
    return SHAPES[shape](rng, LIMIT / rng.uniform(1.5, 9), rng.integers(1, 50)).clip(1, LIMIT).astype(int).tolist()


@pytest.mark.parametrize("shape", SHAPES)
def test_every_count_from_the_fewest_up_holds_each_row_once_within_the_limit(shape):
    for seed in range(40):
        lengths = draw(shape, seed)
        fewest = packing.fewest_parts(lengths, LIMIT)
        for count in range(len(fewest), len(lengths) + 1):
            parts = packing.pack_exactly(lengths, LIMIT, fewest, count)
            assert len(parts) == count
            assert sorted(row for part in parts for row in part) == list(range(len(lengths)))
            assert all(0 < sum(lengths[row] for row in part) <= LIMIT for part in parts)


@pytest.mark.parametrize("shape", SHAPES)
def test_there_are_no_more_micro_batches_than_verl_makes(shape):
    for seed in range(25):
        lengths = draw(shape, seed)
        batch = tu.get_tensordict({"input_ids": jagged([torch.zeros(length) for length in lengths])})
        assert len(packing.fewest_parts(lengths, LIMIT)) <= len(rearrange_micro_batches(batch, LIMIT)[0])


def test_parts_are_split_where_even_loads_do_not_fit(monkeypatch):
    monkeypatch.setattr(packing, "_even_loads", lambda *_: None)
    assert sorted(packing.pack_exactly([3, 3, 3, 3, 12], 12, [[0, 1, 2, 3], [4]], 4)) == [[0], [1, 3], [2], [4]]


@pytest.mark.parametrize("may_share", [False, True])
@pytest.mark.parametrize("places", [[3, 0, 1], [1, 2, 3], [0, 1, 3], [0, 2, 1]])
def test_a_slice_equals_verls_for_every_kind_of_field(places, may_share):
    lengths = [3, 5, 2, 4]
    columns = {
        "tokens": jagged([torch.rand(length) for length in lengths]),
        "routes": jagged([torch.rand(length, 2, 3) for length in lengths]),
        "rotary": tu.nested_tensor_from_tensor_list([torch.rand(4, length) for length in lengths]),
        "weight": torch.rand(4),
        "media": NonTensorStack(*({"number": number} for number in range(4))),
    }
    batch = tu.get_tensordict(columns, {"temperature": 0.7, "lengths": lengths})
    ours, verls = (
        Slicer(batch).take(places, batch_options(batch), may_share),
        tu.index_select_tensor_dict(batch, places),
    )
    assert set(ours.keys()) == set(verls.keys())
    for name in ("tokens", "routes", "rotary", "weight"):
        assert [row.tolist() for row in ours[name].unbind()] == [row.tolist() for row in verls[name].unbind()]
    assert ours["tokens"].to_padded_tensor(0).shape == (3, 5)
    is_shared = ours["tokens"].values().data_ptr() == batch["tokens"].unbind()[places[0]].data_ptr()
    assert is_shared == (may_share and places == [1, 2, 3])
    assert tu.get(ours, "media") == [{"number": place} for place in places]
    assert batch_options(ours) == {"temperature": 0.7, "lengths": lengths}


@pytest.mark.parametrize(
    ("flag", "may_pack"),
    [
        ("actor.policy_loss.loss_mode=gspo", True),
        ("actor.policy_loss.loss_mode=geo_mean", False),
        ("actor.policy_loss.loss_mode=clip_cov", False),
        ("actor.loss_agg_mode=seq-mean-token-sum-norm", False),
        ("model.mtp.enable_train=true", False),
    ],
)
def test_a_loss_that_depends_on_the_cut_keeps_verls(recipe_with, flag, may_pack):
    assert loss_sums_over_rows(recipe_with("plugin", f"actor_rollout_ref.{flag}").actor_rollout_ref) == may_pack
