"""Converted rows wait on disk until the last is read: only then are the schema and the duplicates known."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from verl_brorl.data.records import Record
from verl_brorl.errors import UsageError
from verl_brorl.output_files import draft_of

BATCH_ROWS = 4096
BATCH_CHARS = 8_000_000

_MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
_FIRST_COLUMNS = ("data_source", "prompt", "ability", "reward_model", "extra_info", "target")


class Spool:
    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._rows: list[Record] = []
        self._chars = 0
        self._schemas: list[pa.Schema] = []
        self._has_alternatives = False

    def add(self, row: Record, chars: int) -> None:
        self._rows.append(row)
        self._chars += chars
        self._has_alternatives |= isinstance(row["reward_model"]["ground_truth"], list)
        if len(self._rows) == BATCH_ROWS or self._chars > BATCH_CHARS:
            self._flush()

    def write(self, masks: Mapping[Path, np.ndarray]) -> None:
        """Writes to each path the rows that its mask selects. No path is touched before every file is complete."""
        self._flush()
        schema = self._schema()
        with ExitStack() as stack:
            for path, mask in masks.items():
                with _explained(), pq.ParquetWriter(stack.enter_context(draft_of(path)), schema) as writer:
                    start = 0
                    for table in self._tables(schema):
                        if (selected := mask[start : start + len(table)]).any():
                            writer.write_table(table.filter(selected))
                        start += len(table)

    def _flush(self) -> None:
        if self._rows:
            with _explained():
                table = pa.Table.from_struct_array(pa.array(self._uniform(self._rows)))
            if table["target"].null_count == len(table):
                table = table.drop_columns("target").append_column("target", pa.nulls(len(table), _MESSAGES))
            self._schemas.append(table.schema)
            pickle.dump(table, self._scratch)
            self._rows, self._chars = [], 0

    def _uniform(self, rows: list[Record]) -> list[Record]:
        """A Parquet column has one type, so one gold with alternatives makes a list of every gold."""
        if self._has_alternatives:
            for reward_model in (row["reward_model"] for row in rows):
                if isinstance(reward_model["ground_truth"], str):
                    reward_model["ground_truth"] = [reward_model["ground_truth"]]
        return rows

    def _schema(self) -> pa.Schema:
        *earlier, last = self._schemas
        # Earlier batches may hold as text the golds that the last holds as lists.
        earlier = [_with_gold_type_of(last, schema) for schema in earlier]
        with _explained():
            schema = pa.unify_schemas([*earlier, last], promote_options="permissive")
        order = {name: rank for rank, name in enumerate(_FIRST_COLUMNS)}
        return pa.schema(sorted(schema, key=lambda column: order.get(column.name, len(order))))

    def _tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        self._scratch.seek(0)
        for _ in self._schemas:
            table = pickle.load(self._scratch)  # our own unnamed file
            if set(table.schema) == set(schema):
                yield table.select(schema.names)
            else:
                yield pa.Table.from_pylist(self._uniform(table.to_pylist()), schema=schema)


def _with_gold_type_of(model: pa.Schema, schema: pa.Schema) -> pa.Schema:
    gold = model.field("reward_model").type.field("ground_truth")
    fields = [gold if field.name == gold.name else field for field in schema.field("reward_model").type]
    return schema.set(schema.get_field_index("reward_model"), pa.field("reward_model", pa.struct(fields)))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 40) : error.end]
        raise UsageError(f"a text holds half of a character, at the end of {near!r}. Remove that half") from error
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
        raise UsageError(
            f"a column cannot be stored in Parquet ({error}). Give it one type in every row, or remove it"
        ) from error
