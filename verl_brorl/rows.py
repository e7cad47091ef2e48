"""Where `rollout` and `training` meet: what is known about a row without reading its tokens.

A row's tokens stay in TransferQueue under verl's field names. An expert row has a `loss_mask` of 1, which counts its
tokens in the denominator. The model workers give it a `response_mask` of 0, which keeps it out of verl's policy loss,
importance sampling, rejection, entropy and KL. Its `rollout_log_probs` are the teacher's, if there are any.
A prefix is the start of its row's response, with a `loss_mask` of 0, as a tool's output has.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict

from verl_brorl.record.successes import Success
from verl_brorl.record.table import PromptHistory

TRAIN, VALIDATION = "train", "val"


@dataclass(slots=True)
class Row:
    """One output of one rollout, or one expert trace. It is stored as the row's tag, so async checkpoints hold it."""

    uid: str  # of its group
    number: int  # of its rollout or expert, within the group
    output: int  # 0, unless an agent loop returns several
    prompt_len: int
    response_len: int
    loss_tokens: int
    num_turns: int
    global_steps: int
    min_global_steps: int
    max_global_steps: int
    score: float = 0.0
    correct: bool = False
    filter_value: float = 0.0
    is_final: bool = True  # the last output of its rollout
    is_later: bool = False  # from a retry, or from a round after its group's first
    prefix_len: int = 0  # the tokens of its response that came from a trace
    is_expert: bool = False
    has_teacher: bool = False
    is_padding: bool = False
    speculation: list[int] | None = None  # drafted tokens, accepted tokens, verification steps
    key: str = field(init=False)  # in TransferQueue, in the form that verl expects

    def __post_init__(self) -> None:
        self.key = f"{self.uid}_{self.number}_{self.output}"

    @property
    def position(self) -> tuple[int, int]:
        """Returns the row's sort key within its group: its rollout's number, then its output's."""
        return self.number, self.output

    @property
    def rollout(self) -> tuple[str, int]:
        """Returns an id that all outputs of one rollout share."""
        return self.uid, self.number

    @property
    def advantage_group_id(self) -> str:
        """Returns the id of the rows that share a baseline. Those that continue a prefix form a group of their own."""
        return f"{self.uid}+prefix" if self.prefix_len else self.uid

    @property
    def seq_len(self) -> int:
        return self.prompt_len + self.response_len

    @property
    def is_masked(self) -> bool:
        """Says whether the loss omits some of the response, such as a tool's output. Only then is a mask stored."""
        return self.loss_tokens < self.response_len

    @property
    def is_rollout(self) -> bool:
        """Says whether the policy generated the row, so that it is neither an expert nor padding."""
        return not (self.is_expert or self.is_padding)

    def tag(self) -> dict[str, Any]:
        """Returns the row's metadata as its TransferQueue tag."""
        return {name: getattr(self, name) for name in _TAG_FIELDS} | {"status": "success", "seq_len": self.seq_len}

    @classmethod
    def from_tag(cls, key: str, tag: dict[str, Any]) -> Self:
        """Rebuilds a row from its TransferQueue key and tag."""
        return cls(*parse_key(key), **{name: tag[name] for name in _TAG_FIELDS if name in tag})


_TAG_FIELDS = tuple(name for name in Row.__dataclass_fields__ if name not in ("uid", "number", "output", "key"))


def parse_key(key: str) -> tuple[str, int, int]:
    """Splits a TransferQueue key into its group's uid, its rollout's number and its output's index.

    This is the only reader of keys. They are all that verl's padding rows and a checkpoint say of a row's place.
    """
    uid, number, output = key.rsplit("_", 2)
    return uid, int(number), int(output)


@dataclass
class Outcome:
    """What came of some or all of a prompt's rollouts."""

    rows: list[Row] = field(default_factory=list)
    reward_info: dict[str, dict[str, Any]] = field(default_factory=dict)  # by the key of each rollout's final row
    lost: Counter[str] = field(default_factory=Counter)  # by kind of fault
    first_fault: str | None = None
    retries: int = 0
    reward_seconds: list[float] = field(default_factory=list)  # that each job waited for its rewards
    tool_seconds: list[float] = field(default_factory=list)  # of each rollout that called tools
    tool_errors: int = 0
    has_cut_prompt: bool = False  # verl has cut off its start, to fit rollout.prompt_length
    grades: set[float] = field(default_factory=set)  # the values that were compared with brorl.right_at
    unfinished: int = 0  # rollouts that were truncated, or never closed `</think>`, and so earned nothing
    experts: Counter[str] = field(default_factory=Counter)  # slots for experts, by "used" or by why they stayed empty
    expert_notes: dict[str, str] = field(default_factory=dict)  # one example of each such reason
    own_traces: int = 0  # of the traces in use, the policy's own earlier successes
    prefix_share: float = 0.0  # of its trace
    paid_answer: tuple[str, str] | None = None  # of one right rollout, with the id of the gold
    success: tuple[int, Success] | None = None  # the first right rollout that may be rare, with its number

    def record_lost(self, kind: str, cause: str) -> None:
        """Counts one rollout as lost to this kind of fault, and keeps the first cause."""
        self.lost[kind] += 1
        self.first_fault = self.first_fault or cause

    def add(self, other: "Outcome") -> None:
        """Merges another job's outcome into this one."""
        self.rows += other.rows
        self.reward_info |= other.reward_info
        self.lost = self.lost + other.lost  # not in place: another thread may be reading it
        self.first_fault = self.first_fault or other.first_fault
        self.retries += other.retries
        self.reward_seconds += other.reward_seconds
        self.tool_seconds += other.tool_seconds
        self.tool_errors += other.tool_errors
        self.has_cut_prompt |= other.has_cut_prompt
        self.grades |= other.grades
        self.unfinished += other.unfinished
        self.experts += other.experts
        self.expert_notes |= other.expert_notes
        self.own_traces += other.own_traces
        self.paid_answer = self.paid_answer or other.paid_answer
        self.prefix_share = other.prefix_share or self.prefix_share
        # By number, since the first to finish would be the shortest.
        self.success = min(filter(None, (self.success, other.success)), key=lambda pair: pair[0], default=None)

    @property
    def rollouts(self) -> list[Row]:
        """Returns the final row of each rollout that was scored, and had no prefix."""
        return [row for row in self.rows if row.is_final and not (row.is_expert or row.prefix_len)]

    @property
    def prefixed(self) -> list[Row]:
        """Returns the rows that continue the prefix of a trace."""
        return [row for row in self.rows if row.prefix_len] if self.prefix_share else []

    @property
    def first_rollouts(self) -> list[Row]:
        """Returns the first round's rollouts. Only they are a fair sample, as later rounds follow from rewards."""
        return [row for row in self.rollouts if not row.is_later]

    @property
    def is_all_wrong(self) -> bool:
        """Says whether no rollout was right. It is False if half of them were lost, since more would be lost too."""
        rollouts = self.rollouts
        return len(rollouts) > self.lost.total() and not any(row.correct for row in rollouts)


@dataclass
class Group:
    """One prompt, and its outcome so far."""

    uid: str
    partition: str
    n: int  # `rollout.n`, or the number of samples in validation
    source: str  # the prompt's data_source
    problem: str  # its id, which is the same in every run
    outcome: Outcome = field(default_factory=Outcome)
    rounds: int = 0  # started so far
    size: int = 0  # the rollouts and experts of those rounds, lost ones included
    serial: int = 0  # its place among all the groups that this launch has started
    earlier_rollouts: int = 0  # of a retry: those that its prompt has had in this visit
    generated: int = 0  # of those rollouts so far, scored or not
    done: bool = False
    domain: str = "other"  # the prompt's ability
    prompt_hash: str = ""  # for the run log, in validation
    prompt: Any = ()  # its messages
    dataset_row: Mapping[str, Any] = field(default_factory=dict)  # in training, for a retry
    index: Any = None  # its extra_info.index
    history: PromptHistory = PromptHistory()  # noqa: RUF009 - as it stood at the group's start
    own_success: Success | None = None  # from an earlier visit, under brorl.expert.own

    @property
    def is_retry(self) -> bool:
        """Says whether growth has brought the prompt back, after a group with no right rollout."""
        return self.earlier_rollouts > 0

    @property
    def is_usable(self) -> bool:
        """Says whether enough rows are left for a baseline: a rollout, and another row unless the group is of one."""
        return bool(self.outcome.rollouts) and sum(row.is_final for row in self.outcome.rows) >= min(2, self.size)


@dataclass
class StepReport:
    """The figures of one step's rollouts, before any filter."""

    metrics: dict[str, float]
    accuracy: float | None
    rollouts: int
    generated_tokens: int
    visits: np.ndarray | None = None  # the counts that the step added to the prompts' record
    new_prompts: Sequence[Group] = ()  # the groups whose problems were new to that record


class GroupSampler(Protocol):
    """What the trainer gets from the rollout manager, in place of verl's replay buffer."""

    validated: dict[str, Group]  # by uid; the trainer empties it

    def sample(self, global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, Any]]:
        """Returns the keys and tags of `batch_size` groups, and metrics, as verl's replay buffer does."""

    def validation_groups(self) -> Iterator[Group]:
        """Yields each submitted validation group, in order, as it finishes."""

    def report_step(self) -> StepReport:
        """Returns the figures of the groups that ended since the last report, even if the filter dropped them."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def iter_prompts(batch: TensorDict) -> Iterator[dict[str, Any]]:
    """Yields each row of a batch of prompts as a dict."""
    columns = {name: _column_values(column, len(batch)) for name, column in batch.items()}
    for values in zip(*columns.values(), strict=True):
        yield dict(zip(columns, values, strict=True))


def _column_values(column: Any, rows: int) -> list[Any]:
    """Returns a TensorDict's column as a list with one value a row."""
    if isinstance(column, torch.Tensor):
        return [value.clone() for value in column.unbind()]
    if isinstance(column, NonTensorData):
        return [column.data] * rows
    return [each.data for each in column.tensordicts]


def to_nested_tensor(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Packs one field of several rows into a nested tensor, for a write to TransferQueue."""
    if tensors[0].dim() > 1:
        return torch.nested.as_nested_tensor(list(tensors), layout=torch.jagged)
    # A write unbinds each field once per storage unit, which the strided layout does some 20 times faster.
    # Reads are jagged either way.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.nested.nested_tensor(list(tensors))


@dataclass(slots=True)
class TrainRow(Row):
    """A row, with what the driver works out about it."""

    reward: float = 0.0  # the score, less any KL penalty
    advantage: float = 0.0
    policy_tokens: int = 0  # those in its response_mask, after rejection sampling
    share_weight: float = 1.0  # from brorl.expert.share
    group_weight: float = 1.0  # a first round's size over its group's, or 0 if that is not trained on
    sampling_weight: float = 1.0  # 1 / its chance of being trained on, or 0 if it was not drawn
    token_denominator: float = 0.0  # of its mini-batch's token-mean

    @property
    def weight(self) -> float:
        """Returns the factor on the row's gradient."""
        return self.share_weight * self.group_weight * self.sampling_weight
