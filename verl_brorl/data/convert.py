"""One row of a source becomes one row in verl's format."""

from dataclasses import dataclass
from typing import Any, Literal

from verl_brorl.data import answers, prompts
from verl_brorl.data.generations import Generation, pick, read_generations, read_texts
from verl_brorl.data.layout import VERL_GOLD, Layout, column_key, flatten, is_blank
from verl_brorl.data.records import Record
from verl_brorl.data.tally import Tally
from verl_brorl.errors import UsageError
from verl_brorl.rewards.domains import spec_of
from verl_brorl.rewards.spec import RewardSpec


@dataclass(frozen=True)
class ConvertOptions:
    """None stands for the default, which depends on the row."""

    data_source: str | None = None
    instruction: str | None = None
    system: str | None = None
    experts: int | None = None
    verify: bool = True
    gold_list: Literal["parts", "alternatives"] | None = None
    gold_comma: Literal["decimal", "keep"] | None = None


class Converter:
    def __init__(self, layout: Layout, options: ConvertOptions, source_name: str, semicolons: bool = False) -> None:
        self._layout, self._options = layout, options
        self._source_name, self._semicolons = source_name, semicolons
        self.rows_read = 0
        self.copies_columns = False
        self.dropped, self.without_expert, self.changed = Tally(), Tally(), Tally()

    def convert(self, place: str, row: Record) -> Record | None:
        """None for a row that is dropped, which `dropped` then counts."""
        cells = flatten(row)
        columns = self._layout.columns(cells)
        if all(map(is_blank, row.values())):
            self.changed.add("empty rows skipped", place)
            return None
        self.rows_read += 1
        cell = {part: cells[name] for part, name in columns.items()}
        in_verl_format = "reward_model" in cells and prompts.is_chat(row.get("prompt"))
        keeps_prompt = in_verl_format and columns.get("prompt") == "prompt"

        messages = cell["prompt"] if keeps_prompt else prompts.read_prompt(cell.get("prompt"))
        if not prompts.problem_text(messages):
            self.dropped.add("no prompt", place)
            return None
        data_source = self._options.data_source or cells.get("data_source")
        data_source = self._source_name if is_blank(data_source) else str(data_source)
        spec = spec_of(data_source)
        is_verl_gold = columns.get("gold") == VERL_GOLD
        golds, generations = self._golds_and_generations(cell, is_verl_gold)
        gold = self._gold(place, golds, is_verl_gold, spec)
        if gold is None:
            return None

        if in_verl_format and columns.get("trace") == "target" and self._options.experts is None:
            # Chosen already, and a column of teacher log-probabilities may be aligned with it.
            traces = read_texts(cell["trace"], strip=False)
            traces = traces if any(traces) else []
        else:
            traces = self._traces(place, generations, spec, gold)

        self.copies_columns |= in_verl_format
        converted: Record = {"ability": spec.name}
        if in_verl_format:  # verl copies each column into every rollout, so the generations stay behind
            bulky = columns.get("trace"), columns.get("thinking")
            converted = {name: value for name, value in row.items() if column_key(name) not in bulky}
        extra_info = _fields(converted.get("extra_info"))
        if extra_info.get("index") is None:
            extra_info["index"] = self.rows_read - 1
        return converted | {
            "data_source": data_source,
            "prompt": self._prompt(messages, traces, keeps_prompt, spec),
            "reward_model": {"style": "rule"} | _fields(converted.get("reward_model")) | {"ground_truth": gold},
            "extra_info": extra_info,
            "target": [{"role": "assistant", "content": trace} for trace in traces] or None,
        }

    def _golds_and_generations(self, cell: Record, is_verl_gold: bool) -> tuple[list[str], list[Generation]]:
        """Either may come from the other's column: GSM8K's `answer` is a solution, and MATH has only solutions."""
        gold = cell.get("gold")
        golds = answers.typed_answers([gold] if is_verl_gold and isinstance(gold, str) else gold)
        texts = read_texts(cell.get("trace"))
        # Where other rows have a gold, a row that lacks one must not take it from a model's response.
        solutions = golds if self._layout.used["gold"] else texts
        if len(solutions) == 1 and not is_verl_gold and (final := answers.marked_answer(solutions[0])):
            if answers.shows_work(solutions[0], final):
                self.changed.add("golds taken from the end of a worked solution")
                texts = texts if any(texts) else solutions
            golds = [final]
        if golds and "trace" not in cell and not texts and not is_blank(cell.get("thinking")):
            self.changed.add("traces made of the thinking and the boxed gold")
            texts = [f"\\boxed{{{answers.join_parts(golds)}}}"]
        return golds, read_generations(texts, cell.get("thinking"), cell.get("correct"), cell.get("complete"))

    def _gold(self, place: str, golds: list[str], is_verl_gold: bool, spec: RewardSpec) -> answers.Gold | None:
        if not golds:
            self.dropped.add("no gold answer", place)
            return None
        alternatives = self._options.gold_list == "alternatives" or (is_verl_gold and not self._options.gold_list)
        faults = {answer: why for answer in golds if self._options.verify and (why := answers.fault(answer, spec))}
        real = [self._read_comma(answer) for answer in golds if answer not in faults]
        if faults and not (real and alternatives):
            answer, why = faults.popitem()
            self.dropped.add(f"the gold is {why}", f"{place}: {answer[:30]}")
            return None
        if len(real) == 1:
            return real[0]
        if alternatives:
            return real
        if not self._options.gold_list and answers.are_spellings(real, spec):
            self.changed.add("gold lists that spell one answer in several ways, cut to the first", place)
            return real[0]
        self.changed.add("gold lists joined as required parts; see --gold-list", place)
        return answers.join_parts(real)

    def _read_comma(self, gold: str) -> str:
        if self._options.gold_comma == "decimal":
            return answers.with_decimal_point(gold)
        if self._semicolons and self._options.gold_comma is None and answers.has_comma_number(gold):
            raise UsageError(
                f"in a file with semicolons, the gold {gold} may have a decimal comma. Pass --gold-comma decimal "
                f"to read it as {answers.with_decimal_point(gold)}, or --gold-comma keep to leave golds as typed"
            )
        return gold

    def _traces(self, place: str, generations: list[Generation], spec: RewardSpec, gold: answers.Gold) -> list[str]:
        def rewarded(trace: str) -> bool:
            return not self._options.verify or spec.accepts(trace, gold)

        traces, flaw = pick(generations, 1 if self._options.experts is None else self._options.experts, rewarded)
        if flaw:
            self.without_expert.add(flaw, place)
        return traces

    def _prompt(
        self, messages: list[prompts.Message], traces: list[str], leave_alone: bool, spec: RewardSpec
    ) -> list[prompts.Message]:
        if self._options.system is not None:
            messages = prompts.with_system(messages, self._options.system)
        instruction = self._options.instruction
        if instruction is None:
            text = "\n".join(map(prompts.message_text, messages))
            instruction = "" if leave_alone else spec.instruction(text, traces[0] if traces else "")
        if instruction:
            self.changed.add(f"prompts now end in: {instruction}")
        return prompts.with_instruction(messages, instruction)


def _fields(cell: Any) -> Record:
    return dict(cell) if isinstance(cell, dict) else {}
