"""What a file's traces ask of the agent loop. `check` knows no run's settings, so it names those that they need."""

from dataclasses import dataclass, field

from verl_brorl.data.findings import Findings, counted
from verl_brorl.data.records import Record
from verl_brorl.data.tally import Tally
from verl_brorl.rollout.turns import Trace, Turns

_KEYS = "actor_rollout_ref.rollout"
_VERLS_PARALLEL_CALLS, _VERLS_OUTPUT_LENGTH = 1, 256


@dataclass
class ToolUse:
    traces: int = 0
    with_tools: int = 0
    without_agent: int = 0
    most_steps: int = 0
    most_parallel: int = 0
    longest_output: int = 0
    skipped: Tally = field(default_factory=Tally)

    def add(self, place: str, row: Record, traces: list[Trace]) -> None:
        self.traces += sum(map(bool, traces))
        for trace in (trace for trace in traces if isinstance(trace, Turns)):
            if flaw := trace.flaw or _misfit(row, trace):
                self.skipped.add(f"{flaw}, so training will skip it", place)
                continue
            self.with_tools += 1
            self.without_agent += not row.get("agent_name")
            self.most_steps = max(self.most_steps, len(trace.steps))
            for step in trace.steps:
                self.most_parallel = max(self.most_parallel, len(step.outputs))
                self.longest_output = max(self.longest_output, *map(len, step.outputs))

    def sum_up(self, findings: Findings) -> None:
        findings.warnings += counted(self.skipped, self.traces, "traces")
        if not self.with_tools:
            return
        findings.notes.append(
            f"{self.with_tools:,} traces call tools, whose output is not trained on. In {_KEYS}.multi_turn they need "
            f"those tools, the model's format, and any limits to be at least max_user_turns={self.most_steps} and "
            f"max_assistant_turns={self.most_steps + 1}"
        )
        if self.without_agent:
            findings.warnings.append(
                f"{self.without_agent:,} traces call tools, but their rows have no agent_name. Training will skip "
                f"them unless you set {_KEYS}.agent.default_agent_loop=tool_agent"
            )
        if self.most_parallel > _VERLS_PARALLEL_CALLS:
            findings.warnings.append(
                f"training will skip traces with parallel calls unless you set "
                f"{_KEYS}.multi_turn.max_parallel_calls={self.most_parallel}"
            )
        if self.longest_output > _VERLS_OUTPUT_LENGTH:
            findings.warnings.append(
                f"training will cut tool output that the expert saw whole, unless you set "
                f"{_KEYS}.multi_turn.max_tool_response_length={self.longest_output}"
            )


def _misfit(row: Record, trace: Turns) -> str | None:
    if row.get("agent_name") == "single_turn_agent":
        return "it calls tools, but its row goes to single_turn_agent"
    selection = (row.get("extra_info") or {}).get("tool_selection")
    if selection and any(call.name not in selection for step in trace.steps for call in step.calls):
        return "it calls a tool that its row's tool_selection leaves out"
    if any(0 < len(step.calls) < len(step.outputs) for step in trace.steps):
        return "a turn has more tool outputs than calls"
    return None
