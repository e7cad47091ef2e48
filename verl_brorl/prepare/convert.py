"""One row of a source becomes one row in verl's format."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record
from verl_brorl.prepare import answers, code_rows, images
from verl_brorl.prepare.answers import Choices
from verl_brorl.prepare.code_rows import Unusable, read_task
from verl_brorl.prepare.layout import (
    KNOWN_COLUMNS,
    LOG_PROBS_COLUMN,
    TESTS_COLUMN,
    VERL_GOLD,
    Layout,
    column_key,
    flatten,
)
from verl_brorl.prepare.options import ConvertOptions, Tallies
from verl_brorl.prepare.questions import is_total_row, read_question, require_plain_units
from verl_brorl.prepare.solutions import Solutions
from verl_brorl.prepare.unused_columns import MEDIA_COLUMNS, UnusedColumns
from verl_brorl.rewards.code import are_tests
from verl_brorl.rewards.routing import find_domain, require_fit
from verl_brorl.rewards.spec import RewardSpec
from verl_brorl.text import prompts
from verl_brorl.text.cells import is_blank, parse_cell
from verl_brorl.text.turns import Trace, as_messages, final_turn_text

SOURCE_SYSTEM = "system before --system"  # a key of a converted row, which the refiner removes
_VERLS_COLUMNS = (*MEDIA_COLUMNS, "agent_name", "tools")

_QUESTIONS_OF_CODE = ("description", "problem_description", "problem_statement", "text", "task")


class Converter:
    """Converts the rows of one source to verl's format."""

    def __init__(
        self,
        layout: Layout,
        options: ConvertOptions,
        tallies: Tallies,
        source_name: str,
        separator: str = "",
        folder: Path = Path(),
    ) -> None:
        """The source's relative paths of images start from `folder`."""
        self._folder = folder.absolute()
        self._layout, self._options, self._tallies = layout, options, tallies
        self._source_name, self._solutions = source_name, Solutions(options, tallies, separator)
        self.choices, self._unused_columns = Choices(options.choice_gold, options.seed), UnusedColumns()
        self.copies_columns = self.has_golds = False

    def require_sound_layout(self) -> None:
        """Refuses a source whose rows so far lack a prompt or a gold, or whose columns or golds are ambiguous."""
        if self._layout.seen:  # otherwise every row was a programming task that was dropped
            self._layout.require_prompt_and_gold()
        self.choices.require_one_reading()
        self._solutions.commas.require_one_reading()
        self._unused_columns.require_harmless()

    def convert(self, place: str, row: Record) -> Record | None:
        """Returns the row in verl's format, or None if it is dropped, which the tallies then count with the reason."""
        clashes: dict[str, str] = {}
        source_cells = flatten(row, clashes)
        if clashes:
            self._layout.require_distinct(clashes, source_cells)
        try:
            cells = self._with_code_task(source_cells)
            with_tests = self._with_tests(cells) if cells is source_cells else None
        except Unusable as error:
            self._tallies.rows_read += 1
            self._tallies.dropped.add(str(error), place)
            return None
        cells = with_tests or cells
        found = self._layout.columns(cells)
        if all(map(is_blank, row.values())):
            self._tallies.changed.add("empty rows skipped", place)
            return None
        self._tallies.rows_read += 1
        columns = {part: names[0] for part, names in found.items()}
        cell = {part: cells[name] for part, name in columns.items()}
        in_verl_format = "reward_model" in cells and prompts.is_chat(row.get("prompt"))
        keeps_prompt = in_verl_format and columns.get("prompt") == "prompt"
        context, options = (self._gather_cells(part, cells, keeps_prompt) for part in ("context", "choices"))

        if is_total_row(cells, cell.get("prompt")):
            self._tallies.dropped.add("a spreadsheet's total, not a problem", place)
            return None
        messages = cell.get("prompt", [])
        if columns.get("prompt") == columns.get("trace"):
            messages = prompts.without_trace(messages)
        if "context" not in self._layout.chosen:
            require_plain_units(context)
        if context or not keeps_prompt:
            messages = read_question(messages, context, cell.get("system"))
        if not prompts.problem_text(messages):
            self._tallies.dropped.add("no prompt", place)
            return None
        pictures = {} if keeps_prompt else self._read_images(place, cells)
        if found_images := [image for each in pictures.values() for image in each]:
            messages = images.with_marks(messages, len(found_images))
            _require_media_marks("images", found_images, messages)
        data_source = self._options.data_source or cells.get("data_source")
        data_source = self._source_name if is_blank(data_source) else str(data_source)
        spec = find_domain(data_source, cell.get("gold"))
        if self._options.verify:
            _require_readable_tests(spec, data_source, cell.get("gold"), columns.get("gold"))
        is_verl_gold = columns.get("gold") == VERL_GOLD
        if options and is_blank(cell.get("gold")) and "gold" not in self._layout.chosen:
            cell["gold"] = cells.get("label")  # AGIEval has both columns, and fills this one for choices
        golds, generations = self._solutions.read(cell, messages, spec, is_verl_gold, bool(self._layout.used["gold"]))
        if options and golds:
            lines, golds = self.choices.read(options, golds, prompts.problem_text(messages))
            if not golds:
                self._tallies.dropped.add("an option is empty, or the gold is none of them", place)
                return None
            messages, golds = prompts.with_instruction(messages, lines), [", ".join(golds)]
            self._tallies.changed.add("multiple choice: options are lettered, and the gold is a letter")
        gold = self._solutions.choose_gold(place, golds, is_verl_gold, spec)
        if gold is None:
            return None
        self.has_golds = True
        if self._solutions.is_passed_by_constant(place, spec, gold, messages):
            return None
        if with_tests and not keeps_prompt and not spec.gold_problem(gold, False):
            interface = code_rows.missing_interface(str(gold), prompts.problem_text(messages), cells)
            messages = prompts.with_instruction(messages, interface)
        is_unchecked = not (self._options.verify or spec.claims(gold))
        has_own_scorer = is_unchecked and self._solutions.is_for_own_scorer(gold, messages)
        if not (in_verl_format or spec.claims(gold) or has_own_scorer):
            self._check_unused_columns(cells, columns, messages, gold, bool(options), pictures)

        keeps_traces = in_verl_format and columns.get("trace") == "target" and self._options.experts is None
        self.copies_columns |= in_verl_format
        converted: Record = {"ability": "choice" if options else spec.name}
        if in_verl_format:  # verl copies each column into every rollout, so the generations stay behind
            bulky = [columns.get("trace"), columns.get("thinking")]
            if not keeps_traces:
                bulky.append(LOG_PROBS_COLUMN)  # it would describe other traces
            converted = {
                name: images.encode_images(value) for name, value in row.items() if column_key(name) not in bulky
            }
        if found_images:
            converted["images"] = found_images
        extra_info = _as_dict(converted.get("extra_info"))
        self._keep_columns(source_cells, messages, converted, extra_info)
        if self._options.system is not None:
            converted[SOURCE_SYSTEM] = [message for message in messages if message["role"] == "system"]
        if extra_info.get("index") is None:
            extra_info["index"] = self._tallies.rows_read - 1
        if spec.reads_question:
            extra_info = prompts.with_question(extra_info, messages)
        if keeps_traces:
            traces = self._solutions.check_existing_traces(place, cell, messages, spec, gold, extra_info)
        else:
            traces = self._solutions.select_traces(place, generations, spec, gold, extra_info)
        request = ""
        if options:
            request = prompts.ASK_FOR_LETTERS if "," in gold else prompts.ASK_FOR_LETTER
        return converted | {
            "data_source": data_source,
            "prompt": self._finish_prompt(messages, traces, keeps_prompt or has_own_scorer, spec, request),
            "reward_model": {"style": "rule"} | _as_dict(converted.get("reward_model")) | {"ground_truth": gold},
            "extra_info": extra_info,
            "target": [message for trace in traces for message in as_messages(trace)] or None,
        }

    def _read_images(self, place: str, cells: Record) -> dict[str, list[Any]]:
        """Returns the question's images by column, from the columns that no flag has named."""
        found = {}
        for name in images.image_columns({name: cells[name] for name in self._layout.free_columns(cells)}):
            found[name] = images.read_images(cells[name], self._folder)
            self._layout.used["images"][name] = None
            self._tallies.changed.add(f"cells of {name} kept as images, each at an <image> in the prompt")
            if any(images.is_path(image) and not Path(image).is_file() for image in found[name]):
                self._tallies.warnings.add(f"{name} names a file that is not here, and that training must find", place)
        return found

    def _keep_columns(
        self, cells: Record, messages: list[prompts.Message], converted: Record, extra_info: Record
    ) -> None:
        """Copies the cells that --keep-column names into `extra_info`, or into `converted` if verl itself reads them.

        A reward function sees only `extra_info`.
        """
        for key, name in self._layout.kept.items():
            if key not in cells:
                continue
            self._layout.seen[key] = None
            value = None if is_blank(cells[key]) else cells[key]
            if key in MEDIA_COLUMNS:
                _require_media_marks(key, value := images.encode_images(value), messages)
            if key in _VERLS_COLUMNS:
                converted[key] = value
            elif key == "extra_info":
                extra_info |= _as_dict(parse_cell(value, any_json=True))
            else:
                extra_info[name.rpartition(".")[2]] = value
            where = key if key in (*_VERLS_COLUMNS, "extra_info") else f"extra_info.{name.rpartition('.')[2]}"
            self._tallies.changed.add(f"cells of {name} kept as {where}")

    def _with_code_task(self, cells: Record) -> Record:
        """Returns a known layout's programming task as `prompt`, `ground_truth` and `solutions`, or else `cells`.

        Naming the prompt's or the gold's column turns this off.
        """
        if (
            {"prompt", "gold"} & self._layout.chosen.keys()
            or "reward_model" in cells
            or all(map(is_blank, cells.values()))
        ):
            return cells
        if (task := read_task(cells)) is None:
            return cells
        kept = {
            "data_source",
            *set(KNOWN_COLUMNS["trace"]).difference(task.columns_read),
            *(name for names in self._layout.chosen.values() for name in names),
        }
        others = {name: cell for name, cell in cells.items() if name in kept}
        return others | {"prompt": task.question, "ground_truth": task.tests, "solutions": task.solutions}

    def _with_tests(self, cells: Record) -> Record | None:
        """Returns the row with a gold made of the tests in its gold's column or one such as `test`, or else None."""
        found, is_free = self._layout.peek(cells), self._layout.is_free
        names = found.get("gold") or [name for name in cells if TESTS_COLUMN.fullmatch(name) and is_free(name)]
        is_readable = "gold" in found and are_tests(cells[names[0]])
        if is_readable or not code_rows.may_be_tests([cells[name] for name in names]):
            return None
        trace = found.get("trace") or [
            name for name in ("code", "canonical_solution") if name in cells and is_free(name)
        ]
        programs = code_rows.read_programs(cells[trace[0]]) if trace else None
        if (tests := code_rows.gold_from_test_columns(cells, names, programs or [])) is None:
            return None
        self._tallies.changed.add(f"golds made of the tests in {', '.join(names)}")
        read = {*names, *(trace if programs is not None else ())}
        changed = {name: cell for name, cell in cells.items() if name not in read}
        changed[names[0] if "gold" in found else "ground_truth"] = tests
        if programs is not None:
            changed[trace[0] if "trace" in found else "solution"] = code_rows.as_traces(programs)
        if "prompt" not in found and (name := next(filter(cells.get, _QUESTIONS_OF_CODE), None)):
            changed["prompt"] = changed.pop(name)
        return changed

    def _gather_cells(self, part: str, cells: Record, keeps_prompt: bool) -> Record:
        """Returns the cells of a part with several columns, `context` or `choices`, or none if all are blank.

        A prompt in verl's format is whole, so it gets none unless a flag adds to it.
        """
        gathered = {name: cells[name] for name in self._layout.columns(cells).get(part, ())}
        unwanted = keeps_prompt and part not in self._layout.chosen
        return {} if unwanted or all(map(is_blank, gathered.values())) else gathered

    def _check_unused_columns(
        self,
        cells: Record,
        columns: dict[str, str],
        messages: list[prompts.Message],
        gold: answers.Gold,
        is_choice: bool,
        with_images: Container[str],
    ) -> None:
        """Checks that unused columns hold no part of the question or answer, and warns of a gold from a trace."""
        gold_column = "" if "gold" in self._layout.chosen or is_choice else columns.get("gold")
        if "gold" not in columns:
            self._tallies.warnings.add(
                f"golds were taken from the traces in the column {columns.get('trace')}, so a wrong trace gives a "
                "wrong gold. If another column holds the answers, name it with --gold-column"
            )
        prompt, first_gold = prompts.problem_text(messages), gold if isinstance(gold, str) else gold[0]
        left_out = {name: cell for name, cell in self._layout.unused_cells(cells).items() if name not in with_images}
        self._unused_columns.observe(left_out, prompt, first_gold, gold_column, "trace" in columns)

    def _finish_prompt(
        self, messages: list[prompts.Message], traces: list[Trace], leave_alone: bool, spec: RewardSpec, request: str
    ) -> list[prompts.Message]:
        """Returns the messages with --system applied, and an instruction on the answer's format added.

        That is --instruction, or else the reward's own unless `leave_alone`. A `request` replaces the reward's.
        """
        if self._options.system is not None:
            messages = prompts.with_system(messages, self._options.system)
        instruction = self._options.instruction
        if instruction is None:
            text = "\n".join(map(prompts.message_text, messages))
            instruction = "" if leave_alone else spec.instruction(text, final_turn_text(traces[0]) if traces else "")
            instruction = instruction and (request or instruction)
        if instruction:
            self._tallies.changed.add(f"prompts now end in: {instruction}")
        return prompts.with_instruction(messages, instruction)


def _require_readable_tests(spec: RewardSpec, data_source: str, gold: Any, column: str | None) -> None:
    """Refuses a gold that holds tests in a form that the code reward does not read."""
    try:
        require_fit(spec, data_source, gold)
    except UsageError as error:  # whose advice is to use `prepare`
        raise UsageError(
            f"the column {column} holds tests in a form that the code reward does not read. Write them as assertions, "
            "or as a list of objects with an input and an output. For a scorer of your own, pass --no-verify"
        ) from error


def _require_media_marks(column: str, media: Any, messages: list[prompts.Message]) -> None:
    """Refuses a column of media unless it is a list with one item for each mark, such as `<image>`, in the prompt."""
    mark = f"<{column[:-1]}>"
    marks = sum(prompts.message_text(message).count(mark) for message in messages)
    if not isinstance(media, list | None) or marks != len(media or ()):
        raise UsageError(f"verl needs a list in {column}, with an item for each {mark} in the prompt")


def _as_dict(cell: Any) -> Record:
    """Returns a copy of the cell if it is a dict, and otherwise an empty dict."""
    return dict(cell) if isinstance(cell, dict) else {}
