"""A row's gold, and the traces that earn it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record
from verl_brorl.prepare import answers
from verl_brorl.prepare.constants import passing_constant
from verl_brorl.prepare.options import ConvertOptions, Tallies
from verl_brorl.rewards.spec import RewardOptions, RewardSpec
from verl_brorl.text.cells import as_list, is_blank, parse_cell
from verl_brorl.text.prompts import Message, as_chat, problem_text
from verl_brorl.text.traces import read_traces
from verl_brorl.text.turns import Trace, Turns, final_turn_text, json_or_text, trace_as_text

_FALSE = frozenset({"false", "no", "n", "f", "0", "0.0", "-1", "-1.0", "wrong", "incorrect", "falsch", "faux", "falso"})
_PARTIAL_KEPT = "traces with no final answer kept, which only brorl.expert.use=prefix can use"


@dataclass(frozen=True)
class Generation:
    """A candidate for a row's expert trace."""

    trace: Trace
    flaw: str | None = None  # why it cannot be an expert, as far as is known without the reward
    as_partial: str | None = None  # its text with nothing added, unless it calls tools or is finished and flagged wrong


class Solutions:
    """Reads the golds and the traces of one source's rows, and checks them with the reward."""

    def __init__(self, options: ConvertOptions, tallies: Tallies, separator: str) -> None:
        self._options, self._tallies, self.commas = options, tallies, answers.Commas(separator)
        self._missing_tools: dict[str, str] = {}

    def read(
        self, cell: Record, prompt: list[Message], spec: RewardSpec, is_verl_gold: bool, has_gold_column: bool
    ) -> tuple[list[str], list[Generation]]:
        """Returns a row's gold answers and its candidate traces.

        Either may come from the other's column: GSM8K's `answer` is a solution, and MATH has only solutions.
        """
        gold = cell.get("gold")
        texts = _read_trace_cell(cell.get("trace"), prompt)
        is_check = not spec.claims(gold) and self.is_for_own_scorer(gold, prompt)
        if is_check and self._options.verify:
            raise UsageError(
                f"a gold must be text, a number or a list of them, not {str(gold)[:60]}. Golds that describe a check "
                "need a scorer of your own: keep them with --no-verify, and name it in reward_kwargs.scorers. If the "
                "answer is in another column or a nested field, name that with --gold-column"
            )
        if is_check or spec.claims(gold):  # one gold, which holds no worked solution
            golds = [gold if isinstance(gold, str) else json.dumps(gold)]
            return golds, read_generations(texts, cell.get("thinking"), cell.get("correct"), cell.get("complete"))
        is_whole = is_verl_gold and isinstance(gold, str) and not self._options.gold_list
        if is_whole and isinstance(parse_cell(gold, refuse=False), list):
            self._tallies.changed.add("golds that are the text of a list, kept as one answer; see --gold-list")
        golds = answers.typed_answers([gold] if is_whole else gold)
        # Where other rows have a gold, a row that lacks one must not take it from a model's response.
        solutions = golds if has_gold_column else list(map(final_turn_text, texts))
        if len(solutions) == 1 and not is_verl_gold and (final := answers.marked_answer(solutions[0])):
            if answers.shows_work(solutions[0], final):
                self._tallies.changed.add("golds taken from the end of a worked solution")
                texts = texts if any(texts) else [*solutions]
            golds = [final]
        only_thinks = "trace" not in cell and not texts and not is_blank(cell.get("thinking"))
        if golds and only_thinks and not self._options.keep_partial:
            self._tallies.changed.add("traces made of the thinking and the boxed gold")
            texts = [f"\\boxed{{{answers.join_parts(golds)}}}"]
        return golds, read_generations(texts, cell.get("thinking"), cell.get("correct"), cell.get("complete"))

    def is_for_own_scorer(self, gold: Any, prompt: list[Message]) -> bool:
        """Returns whether the gold describes a check, which only a user's own scorer can run, and is no answer."""
        return "{" in str(gold) and answers.describes_check(gold, problem_text(prompt))

    def choose_gold(self, place: str, golds: list[str], is_verl_gold: bool, spec: RewardSpec) -> answers.Gold | None:
        """Returns the row's gold, as one answer or a list of alternatives, or None if the row has no usable one."""
        if not golds:
            self._tallies.dropped.add("no gold answer", place)
            return None
        alternatives = self._options.gold_list == "alternatives" or (is_verl_gold and not self._options.gold_list)
        faults = {answer: why for answer in golds if self._options.verify and (why := _gold_fault(answer, spec))}
        real = [self._read_comma(place, answer) for answer in golds if answer not in faults]
        if faults and not (real and alternatives):
            answer, why = faults.popitem()
            self._tallies.dropped.add(f"the gold is {why}", f"{place}: {answer[:30]}")
            return None
        if len(real) == 1:
            return real[0]
        if alternatives:
            return real
        if not self._options.gold_list and answers.are_spellings(real, spec):
            self._tallies.changed.add("gold lists that spell one answer in several ways, cut to the first", place)
            return real[0]
        self._tallies.changed.add("gold lists joined as required parts; see --gold-list", place)
        return answers.join_parts(real)

    def is_passed_by_constant(self, place: str, spec: RewardSpec, gold: answers.Gold, prompt: list[Message]) -> bool:
        """Returns whether a programming task is dropped because one constant passes all its tests, and counts it."""
        if not (self._options.verify and spec.gold_is_tests and spec.claims(gold)):
            return False

        def passes(response: str) -> bool:
            """Returns whether the response passes the tests, or False with a warning if they cannot run here."""
            if missing := self._why_unscorable(spec, gold):
                self._tallies.warnings.add(f"constants were not tried on assertions: {missing}")
            return not missing and spec.accepts(response, gold, sandbox_url=self._options.sandbox_url)

        if (constant := passing_constant(gold, problem_text(prompt), passes)) is None:
            return False
        if constant.is_given_away:
            self._tallies.dropped.add("one constant passes all its tests", f"{place}: {constant.text[:30]}")
        else:
            self._tallies.warnings.add("rows have a single test, which one constant passes", place)
        return constant.is_given_away

    def _why_unscorable(self, spec: RewardSpec, gold: answers.Gold) -> str:
        """Returns why this machine cannot score the gold, such as a missing sandbox, or an empty string if it can."""
        if spec.name not in self._missing_tools:
            try:
                spec.require_tools(gold, RewardOptions(sandbox_url=self._options.sandbox_url))
            except UsageError as error:
                self._missing_tools[spec.name] = str(error)
        return self._missing_tools.get(spec.name, "")

    def _can_score(self, spec: RewardSpec, gold: answers.Gold) -> bool:
        """Returns whether this machine can score the gold. If not, it warns, or raises for supervised training.

        Converting for RL needs no sandbox, since training judges every trace again.
        """
        if not (missing := self._why_unscorable(spec, gold)):
            return True
        if self._options.judges_last:
            raise UsageError(
                f"supervised training would learn traces that nothing has judged: {missing} "
                "If you know that they are right, pass --no-verify"
            )
        self._tallies.warnings.add(f"traces were kept unjudged: {missing}")
        return False

    def _read_comma(self, place: str, gold: str) -> str:
        """Returns the gold with a decimal comma made a point if --gold-comma says so, and warns without the flag."""
        if self._options.gold_comma == "decimal":
            return answers.with_decimal_point(gold)
        if self._options.gold_comma is None and self.commas.observe(gold):
            self._tallies.warnings.add("golds such as 2,5 are read as two numbers; see --gold-comma", place)
        return gold

    def select_traces(
        self, place: str, generations: list[Generation], spec: RewardSpec, gold: answers.Gold, extra_info: Record
    ) -> list[Trace]:
        """Returns up to --experts traces that the reward accepts, then unfinished ones under --keep-partial."""
        count = 1 if self._options.experts is None else self._options.experts
        whole, unfinished = generations, []
        if self._options.keep_partial:
            whole = [each for each in generations if not _is_partial(each.as_partial, spec)]
            unfinished = [text for each in generations if (text := each.as_partial) and _is_partial(text, spec)]
        traces, flaw = _pick_traces(whole, count, partial(self._is_rewarded, spec, gold, extra_info))
        unfinished = list(dict.fromkeys(unfinished))[: count - len(traces)]  # whole traces come first
        self._tallies.changed.add(_PARTIAL_KEPT, place, len(unfinished))
        if flaw and not unfinished:
            could_keep = not self._options.judges_last and any(_is_partial(each.as_partial, spec) for each in whole)
            self._tallies.without_expert.add(f"{flaw}; see --keep-partial" if could_keep else flaw, place)
        return [*traces, *unfinished]

    def _is_rewarded(self, spec: RewardSpec, gold: answers.Gold, extra_info: Record, trace: str) -> bool:
        """Returns whether the reward accepts the trace. One that is not checked counts as accepted."""
        if self._options.verify and self._can_score(spec, gold):
            return spec.accepts(trace, gold, extra_info, sandbox_url=self._options.sandbox_url)
        return True

    def check_existing_traces(
        self, place: str, cell: Record, prompt: list[Message], spec: RewardSpec, gold: answers.Gold, extra_info: Record
    ) -> list[Trace]:
        """Returns the traces that a row in verl's format already has, with each unusable one made empty.

        A teacher's log-probabilities may be aligned with them, so each keeps its place.
        """
        traces = _read_trace_cell(cell["trace"], prompt, strip=False)
        judges = self._options.judges_last or self._options.keep_partial
        for number, trace in enumerate(traces):
            if isinstance(trace, Turns) and trace.flaw:
                self._tallies.warnings.add(f"traces were left out: {trace.flaw}", place)
                traces[number] = ""
            elif self._options.keep_partial and isinstance(trace, str) and _is_partial(trace, spec):
                self._tallies.changed.add(_PARTIAL_KEPT, place)
            elif trace and judges and not self._is_rewarded(spec, gold, extra_info, trace_as_text(trace)):
                self._tallies.without_expert.add("the reward rejects it", place)
                traces[number] = ""
        return traces if any(traces) else []


def _gold_fault(gold: str, spec: RewardSpec) -> str | None:
    """Returns why the reward cannot use the gold, such as that it is a placeholder, or None if it can."""
    is_prose = spec.gold_is_final_answer and answers.is_unmarked_solution(gold, spec)
    return "a worked solution that marks no final answer" if is_prose else answers.gold_defect(gold, spec)


# A row's candidate traces, and the choice of complete and correct ones among them.


def _read_trace_cell(cell: Any, prompt: list[Message] | None = None, strip: bool = True) -> list[Trace]:
    """Returns the traces in a cell, which may hold a text, a list of texts or chat messages."""
    if isinstance(cell, str) and '"tool_calls"' in cell and isinstance(parse_cell(cell), list):
        cell = json_or_text(cell)  # `decoded` keeps 0.5 as text, which would change a call's arguments
    cell = as_chat(parse_cell(cell))
    # A number is a bare answer in a column called `solution`, not a trace.
    traces = [] if isinstance(cell, int | float) else read_traces(cell, prompt)
    return [trace.strip() if strip and isinstance(trace, str) else trace for trace in traces]


def read_generations(answers: list[Trace], thinking: Any, correct: Any, complete: Any) -> list[Generation]:
    """Returns a candidate for each answer, joined to its thinking and marked with any flaw that its flags show.

    `thinking` and the two flags are cells with one entry for each answer, or blank.
    """
    thoughts = list(map(final_turn_text, _read_trace_cell(thinking))) if not is_blank(thinking) else []
    answers = answers or [""] * len(thoughts)
    if not any(answers) and not any(thoughts):
        return []
    columns = zip(
        answers,
        _one_per_generation(thoughts, len(answers), "thinking"),
        _one_per_generation(as_list(correct), len(answers), "correct"),
        _one_per_generation(as_list(complete), len(answers), "complete"),
        strict=True,
    )
    return [_make_generation(*entries) for entries in columns]


def _pick_traces(
    generations: list[Generation], count: int, rewarded: Callable[[str], bool]
) -> tuple[list[Trace], str | None]:
    """Returns the first `count` distinct rewarded traces and, if there is none, why the best candidate failed."""
    picked: list[Trace] = []
    flaw = None
    for generation in generations:
        if len(picked) == count:
            break
        if generation.flaw:
            flaw = flaw or generation.flaw
        elif generation.trace not in picked:
            if rewarded(trace_as_text(generation.trace)):
                picked.append(generation.trace)
            else:
                flaw = "the reward rejects it"
    return picked, None if picked else flaw


def _make_generation(trace: Trace, thought: str | None, correct: Any, complete: Any) -> Generation:
    """Returns one candidate: the trace after its thinking, with a flaw if it is cut off or flagged as bad."""
    is_blank_answer, text = not final_turn_text(trace), None
    if isinstance(trace, str):
        text = trace = _join_thinking(thought, trace)
        if is_blank_answer and thought:  # nothing says that the thinking has ended
            text = thought if thought.startswith("<think>") else f"<think>\n{thought}"
    elif trace.flaw:
        return Generation(trace, trace.flaw)
    else:
        first, *others = trace.steps
        trace = replace(trace, steps=(replace(first, text=_join_thinking(thought, first.text)), *others))
    is_cut_off = is_blank_answer or final_turn_text(trace).rfind("<think>") > final_turn_text(trace).rfind("</think>")
    if _is_false(complete):
        return Generation(trace, "flagged as incomplete", text)
    if _is_false(correct):  # as data sets flag every trace that was cut off
        return Generation(trace, "flagged as wrong", text if is_cut_off else None)
    return Generation(trace, "cut off before its answer" if is_cut_off else None, text)


def _is_partial(text: str | None, spec: RewardSpec) -> bool:
    """Returns whether the text is a trace with no final answer."""
    return bool(text and not spec.has_answer(text))


def _join_thinking(thought: str | None, answer: str) -> str:
    """Returns the answer with the thought before it in `<think>` tags, unless it has its own thinking."""
    if not thought or "</think>" in answer:
        return answer
    thought = thought.removeprefix("<think>").removesuffix("</think>").strip()
    return f"<think>\n{thought}\n</think>\n\n{answer}"


def _one_per_generation(entries: list[Any], count: int, part: str) -> list[Any]:
    """Returns a column's entries, one for each of `count` generations, or Nones if blank. Refuses another number."""
    if all(map(is_blank, entries)):
        return [None] * count
    if len(entries) != count:
        raise UsageError(
            f"there are {count} generation(s) but {len(entries)} entries in the {part} column. "
            f"Name the column that describes them with --{part}-column, or ignore it with --{part}-column ''"
        )
    return entries


def _is_false(flag: Any) -> bool:
    """Returns whether a flag's cell says no, as `false`, `0` or `wrong` do. A blank one does not."""
    return flag is not None and str(flag).strip().casefold() in _FALSE
