"""A training step in plain torch, written from the papers' formulas. It shares no code with the package or verl."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import stdev

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from support import tiny
from support.launcher import RESPONSE_LENGTH

LEARNING_RATE = 2.0
# With plain SGD, a checkpoint minus the one before is the gradient.
PLAIN_SGD = (
    "actor_rollout_ref.actor.optim.optimizer=SGD",
    f"actor_rollout_ref.actor.optim.lr={LEARNING_RATE}",
    "actor_rollout_ref.actor.optim.weight_decay=0",
    "actor_rollout_ref.actor.optim.clip_grad=1e9",
    "trainer.save_freq=1",
)


def model_after(run, step):
    actor = run.folder / f"global_step_{step}/actor"
    whole = actor / "model/huggingface"  # Megatron saves this, and FSDP a file for each rank
    # An MoE's default kernel has no float64.
    kind = AutoModelForImageTextToText if (run.model / "preprocessor_config.json").exists() else AutoModelForCausalLM
    model = kind.from_pretrained(whole if whole.exists() else run.model, experts_implementation="eager")
    if step and not whole.exists():
        files = sorted(actor.glob("model_world_size_*_rank_*.pt"))
        ranks = [torch.load(file, weights_only=False) for file in files]
        model.load_state_dict({name: torch.cat([rank[name]._local_tensor for rank in ranks]) for name in ranks[0]})
    return model.double()


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def _first_moment(run, step):
    if not step:
        return 0.0
    saved = torch.load(run.folder / f"global_step_{step}/actor/optim_world_size_1_rank_0.pt", weights_only=False)
    return torch.cat([state["exp_avg"]._local_tensor.flatten() for _, state in sorted(saved["state"].items())]).double()


def token_statistics(model, row):
    """The probability of each response token, and the entropy there."""
    number = {character: index + 1 for index, character in enumerate(tiny.CHARACTERS)}
    prompt, response = [number[c] for c in row["input"]], [number[c] for c in row["output"]]
    if len(response) < RESPONSE_LENGTH:
        response.append(0)
    probs = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].softmax(-1)
    return probs[range(len(response)), response], -(probs * probs.log()).sum(-1)


def tokens_in(rows):
    """With their prompts. A response that is not of full length has a stop token."""
    return sum(len(row["input"]) + min(RESPONSE_LENGTH, len(row["output"]) + 1) for row in rows)


@torch.no_grad()
def token_entropy(run, step):
    """The mean over the tokens of the step's rollouts, where each row counts by its weight."""
    model, rows = model_after(run, step - 1), [row for row in run.rows(step) if not row["is_expert"]]
    weighted = [(row["weight"], token_statistics(model, row)[1]) for row in rows if row["weight"]]
    return float(sum(w * each.sum() for w, each in weighted) / sum(w * len(each) for w, each in weighted))


@dataclass
class Method:
    share: float | None = None
    gamma: float = 0.5
    ratio: str = "mis"
    clip: tuple[float, float] | None = None
    dual_clip: float | None = None  # the highest ratio that counts against a negative advantage
    entropy: float = 2.5e-4
    kl: float = 0.0
    token_mean: bool = False
    subsampled: bool = False  # then the dump's weights say which rows count, and how much
    teacher: dict | None = None  # probabilities by the trace's text
    rate: float = LEARNING_RATE
    reshape: Callable = float  # of each centred reward
    maxrl: bool = False
    by_deviation: bool = False  # as GRPO divides
    whole_groups: bool = False  # groups differ in size, and weigh as their first rounds
    train_rows: int | None = None  # then the dump says which rows were drawn, but not what they weigh
    statistics: Callable = token_statistics
    trains_prefix: bool = False  # as no run may
    first_update: int | None = None  # its groups, where separate_async makes two. Those of equal rewards count

    def expert_ratio(self, row, p, p_old):
        p_ext = (self.teacher or {}).get(row["output"], (p_old + 1) / 2)
        ratios = {"mis": 2 * p / (p_old + p_ext), "luffy": p / (p + 0.1), "none": p / p_old, "supervised": p.log()}
        return ratios[self.ratio]

    def share_weights(self, group):
        experts = sum(row["is_expert"] for row in group)
        if self.share is None or not experts:
            return [1.0] * len(group)
        each = {True: self.share / experts, False: (1 - self.share) / (len(group) - experts)}
        return [len(group) * each[row["is_expert"]] for row in group]

    def trains_on(self, group):
        return not self.train_rows or len({(row["score"], row["correct"]) for row in group}) > 1

    def advantage(self, row, group, baseline):
        if self.by_deviation:
            return (row["score"] - baseline) / (stdev(other["score"] for other in group) + 1e-6)
        if not self.maxrl:
            return self.reshape(row["score"] - baseline)
        rate = sum(other["correct"] for other in group) / len(group)
        alike = [other["score"] for other in group if other["correct"] == row["correct"]]
        return (row["correct"] - rate) / (rate + 1e-6) + row["score"] - sum(alike) / len(alike)

    def stands_for(self, row, group):
        """How many rows of its kind a row stands for."""
        if not self.train_rows:
            return 1
        kind = [other for other in group if all(other[key] == row[key] for key in ("correct", "is_expert"))]
        drawn = sum(other["weight"] > 0 for other in kind)
        assert drawn == min(len(kind), self.train_rows)
        return (row["weight"] > 0) * len(kind) / drawn

    def loss(self, model, old_model, reference, groups, rows_a_group):
        total, tokens = 0.0, 0.0
        for group in groups:
            weights = self.share_weights(group)
            baseline = sum(weight * row["score"] for weight, row in zip(weights, group, strict=True)) / len(group)
            for weight, row in zip(weights, group, strict=True):
                advantage = self.advantage(row, group, baseline)
                if self.whole_groups:
                    weight *= rows_a_group / len(group) * self.stands_for(row, group)
                if not weight:
                    continue
                p, entropy = self.statistics(model, row)
                p_old, p_ref = (self.statistics(frozen, row)[0].detach() for frozen in (old_model, reference))
                if not self.trains_prefix:
                    p, p_old, p_ref, entropy = (each[row.get("prefix_len", 0) :] for each in (p, p_old, p_ref, entropy))
                if row["is_expert"]:
                    losses = -advantage * (1 - p.detach()) ** self.gamma * self.expert_ratio(row, p, p_old)
                else:
                    losses = -advantage * p / p_old
                    if self.clip:
                        losses = losses.maximum(-advantage * (p / p_old).clamp(*self.clip))
                    if self.dual_clip and advantage < 0:
                        losses = losses.clamp(max=-advantage * self.dual_clip)
                    losses = losses - self.entropy * entropy + self.kl * (p / p_ref).log() ** 2 / 2
                total = total + (row["weight"] if self.subsampled else weight) * losses.sum()
                tokens += weight * len(p)
        return total / (tokens if self.token_mean else len(groups) * rows_a_group * 128)

    def error(self, run, step, mini_batches=1, n=8, reference_step=0):
        """The distance between the run's update and the oracle's, relative to the oracle's."""
        actual, expected = self.updates(run, step, mini_batches, n, reference_step)
        return ((actual - expected).norm() / expected.norm()).item()

    def error_under_adam(self, run, step, n):
        """As `error`, for a step of one mini-batch with verl's own optimiser, which clips the gradient's norm to 1."""
        model, groups = model_after(run, step - 1), [group for group in run.groups(step) if self.trains_on(group)]
        self.loss(model, model_after(run, step - 1), model_after(run, 0), groups, n).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        expected = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        actual = (_first_moment(run, step) - 0.9 * _first_moment(run, step - 1)) / 0.1
        return ((actual - expected).norm() / expected.norm()).item()

    def updates(self, run, step, mini_batches=1, n=8, reference_step=0):
        """How the run changed the weights in this step, and how the oracle does."""
        old_model, reference, groups = model_after(run, step - 1), model_after(run, reference_step), run.groups(step)
        model = copy.deepcopy(old_model)
        optimizer = torch.optim.SGD(model.parameters(), lr=self.rate)
        groups = [group for group in groups if self.first_update or self.trains_on(group)]
        edges = {part * len(groups) // mini_batches for part in range(mini_batches + 1)}
        for first, end in pairwise(sorted(edges | {self.first_update or 0})):
            optimizer.zero_grad()
            if trained := [group for group in groups[first:end] if self.trains_on(group)]:
                self.loss(model, old_model, reference, trained, n).backward()
            optimizer.step()
        return flat(model_after(run, step)) - flat(old_model), flat(model) - flat(old_model)
