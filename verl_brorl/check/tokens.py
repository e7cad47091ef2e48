"""The checks that need a model's tokenizer. Prompts and traces go through the code that training uses."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from statistics import median_low

from verl_brorl.check.scan import CheckReport, Example, format_tally
from verl_brorl.rewards.thinking import ends_thinking, opens_thinking
from verl_brorl.text.chat_tokens import ChatTokens, ModelOptions, rollout_context
from verl_brorl.text.terminal import Tally
from verl_brorl.text.traces import Unreplayable, align_log_probs, without_repeated_think
from verl_brorl.text.turns import Turns, is_usable_trace

_CLOSED_THINKING = re.compile(r"</think>\s*\Z")
_SHOWN_TOKENS = 12
_NEVER_CLOSED = "the template opens <think>, but the trace never closes it, so training will skip it"


class TokenCheck:
    def __init__(
        self, options: ModelOptions, report: CheckReport, max_model_len: int | None, as_prefixes: bool
    ) -> None:
        self._options, self._report, self._as_prefixes = options, report, as_prefixes
        self._refused, self._prompt_faults, self._trace_faults = Tally(), Tally(), Tally()
        self._lengths: dict[str, list[int]] = {"prompts": [], "traces": []}
        self._unreplayable = 0
        self._chat = ChatTokens(options)
        self._tokenizer = self._chat.tokenizer
        self._context = rollout_context({"max_model_len": max_model_len}, self._chat.positions)
        if (max_model_len or 0) > self._context.tokens:
            report.errors.append(f"--max-model-len is above {self._context.setting}, which verl refuses")

    def check_example(self, example: Example) -> Iterator[str]:
        """Tokenises a row's prompt and traces, and counts their faults.

        It yields each trace that fits, as the text that the reward function would get in training.
        """
        limits = self._options
        try:
            prompt_ids = self._chat.prompt_ids(example.messages)
        except Exception as error:  # a template may raise anything
            self._refused.add(f"the chat template fails: {str(error)[:200]}", example.place)
            return
        self._lengths["prompts"].append(len(prompt_ids))
        room = self._context.room(len(prompt_ids))
        if len(prompt_ids) > limits.max_prompt_length:
            self._prompt_faults.add(f"the prompt is over {limits.max_prompt_length:,} tokens", example.place)
        elif room < 1:
            self._prompt_faults.add(f"the prompt leaves no room within {self._context.setting}", example.place)
        for trace, log_probs in zip_longest(example.traces, example.log_probs):
            if not is_usable_trace(trace):
                continue
            turns = Turns((), trace) if isinstance(trace, str) else trace
            replay = self._chat.replay(example.messages, prompt_ids)
            try:
                replay.add_trace(turns)
            except Unreplayable as error:
                self._unreplayable += 1
                self._trace_faults.add(f"{error}, so training will skip it", example.place)
                continue
            ids = replay.response_ids
            if log_probs is not None and not self._as_prefixes and align_log_probs(log_probs, replay.mask) is None:
                self._trace_faults.add(
                    "it has more or fewer tokens than log-probabilities, so training will skip it", example.place
                )
            self._lengths["traces"].append(len(ids))
            self._report.example = self._report.example or self._describe_tokens(example, prompt_ids, ids)
            texts = [*(step.text for step in turns.steps), turns.answer]
            contexts = (self._tokenizer.decode(context) for context, _ in replay.turns)
            disagreement = next(filter(None, map(think_disagreement, contexts, texts)), None)
            if disagreement and not (self._as_prefixes and disagreement == _NEVER_CLOSED):
                self._trace_faults.add(disagreement, example.place)
            if self._as_prefixes:  # training cuts one that is too long
                continue
            skipped = "so training will skip it"
            if turns.steps:
                skipped += " unless it cuts the tools' output enough"
            if len(ids) > room:
                self._trace_faults.add(f"with its prompt it is over {self._context.setting}, {skipped}", example.place)
            elif len(ids) > limits.max_response_length:
                self._trace_faults.add(f"over {limits.max_response_length:,} tokens, {skipped}", example.place)
            else:
                yield self._chat.decode_for_reward(ids)

    def add_to_report(self, rows: int) -> None:
        """Adds the counted faults, and the lengths of prompts and traces, to the report."""
        report = self._report
        report.errors += format_tally(self._refused, rows)
        none_fits = self._prompt_faults.total == rows
        (report.errors if none_fits else report.warnings).extend(format_tally(self._prompt_faults, rows))
        report.warnings += format_tally(self._trace_faults, len(self._lengths["traces"]) + self._unreplayable, "traces")
        room = self._context.room(max(self._lengths["prompts"], default=0))
        if 0 < room < self._options.max_response_length:
            report.notes.append(f"{self._context.setting} ends a response to the longest prompt at {room:,} tokens")
        for name, sizes in self._lengths.items():
            if sizes:
                report.notes.append(f"{name} have a median of {median_low(sizes):,} tokens, at most {max(sizes):,}")

    def _describe_tokens(self, example: Example, prompt_ids: list[int], ids: list[int]) -> dict[str, str]:
        """Returns one row's prompt and response for display, with the tokens at their boundaries."""

        def tokens(part: list[int]) -> str:
            return "|".join(self._tokenizer.decode([token]) for token in part)

        return {
            "where": example.place,
            f"prompt, {len(prompt_ids):,} tokens": _cut_middle(self._tokenizer.decode(prompt_ids)),
            f"response, {len(ids):,} tokens": _cut_middle(self._tokenizer.decode(ids)),
            "last prompt tokens": tokens(prompt_ids[-_SHOWN_TOKENS:]),
            "first response tokens": tokens(ids[:_SHOWN_TOKENS]),
            "last response tokens": tokens(ids[-_SHOWN_TOKENS:]),
        }


def think_disagreement(prompt_text: str, trace: str) -> str | None:
    """Returns how a trace's <think> tags conflict with those of the prompt's template, or None if they fit."""
    response = without_repeated_think(prompt_text, trace)
    if opens_thinking(prompt_text):
        if not ends_thinking(response):
            return _NEVER_CLOSED
        if "<think>" in response:
            return "the template opens <think>, and the trace opens it again after other text"
    elif _CLOSED_THINKING.search(prompt_text) and "</think>" in response:
        return "the template has closed the thinking, but the trace thinks"
    elif "</think>" in response and "<think>" not in response:
        return "the trace closes a <think> that neither it nor the template opens"
    return None


def _cut_middle(text: str, kept: int = 300) -> str:
    """Returns the text, or only its first and last `kept` characters if it is longer than those."""
    return text if len(text) <= 2 * kept else f"{text[:kept]} [...] {text[-kept:]}"
