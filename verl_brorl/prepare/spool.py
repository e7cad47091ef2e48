"""Converted rows wait on disk until the last is read: only then are the schema and the duplicates known."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from verl_brorl.errors import UsageError
from verl_brorl.files.reading import Record
from verl_brorl.files.writing import atomic_output

BATCH_ROWS = 4096
BATCH_CHARS = 8_000_000

Reshape = Callable[[pa.Table], pa.Table]

MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
_FIRST_COLUMNS = ("data_source", "prompt", "ability", "reward_model", "extra_info", "target")


class Spool:
    """Holds converted rows in a scratch file, in batches, and then writes them as Parquet."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._rows: list[Record] = []
        self._chars = 0
        self._schemas: list[pa.Schema] = []
        self._has_alternatives = self._has_text_index = False

    def add(self, row: Record, chars: int) -> None:
        """Buffers a row of about `chars` characters, and moves the batch to the scratch file once it is full."""
        self._rows.append(row)
        self._chars += chars
        self._has_alternatives |= isinstance(row["reward_model"]["ground_truth"], list)
        self._has_text_index |= isinstance(row["extra_info"]["index"], str)
        if len(self._rows) == BATCH_ROWS or self._chars > BATCH_CHARS:
            self._flush()

    def write(self, masks: Mapping[Path, np.ndarray], reshape: Reshape | None = None) -> dict[Path, int]:
        """Writes to each path the rows that its mask selects, and returns each file's number of rows.

        No path is touched before every file is complete.
        """
        self._flush()
        schema, reshape, sizes = self._unified_schema(), reshape or (lambda table: table), dict.fromkeys(masks, 0)
        with ExitStack() as stack:
            for path, mask in masks.items():
                draft = stack.enter_context(atomic_output(path))
                with _explain_arrow_errors(), pq.ParquetWriter(draft, reshape(schema.empty_table()).schema) as writer:
                    start = 0
                    for table in self._read_batches(schema):
                        if (selected := mask[start : start + len(table)]).any():
                            writer.write_table(rows := reshape(table.filter(selected)))
                            sizes[path] += len(rows)
                        start += len(table)
        return sizes

    def _flush(self) -> None:
        """Moves the buffered rows to the scratch file as one Arrow table."""
        if self._rows:
            with _explain_arrow_errors():
                table = pa.Table.from_struct_array(pa.array(self._unify_types(self._rows)))
            if table["target"].null_count == len(table):
                table = table.drop_columns("target").append_column("target", pa.nulls(len(table), MESSAGES))
            self._schemas.append(table.schema)
            pickle.dump(table, self._scratch)
            self._rows, self._chars = [], 0

    def _unify_types(self, rows: list[Record]) -> list[Record]:
        """Gives the rows' golds one type and their indices one type, as a Parquet column needs, and returns the rows.

        One gold with alternatives makes a list of every gold. One index that is text, as DAPO's are, makes text of all.
        """
        if self._has_text_index:
            for row in rows:
                row["extra_info"]["index"] = str(row["extra_info"]["index"])
        if self._has_alternatives:
            for reward_model in (row["reward_model"] for row in rows):
                if isinstance(reward_model["ground_truth"], str):
                    reward_model["ground_truth"] = [reward_model["ground_truth"]]
        return rows

    def _unified_schema(self) -> pa.Schema:
        """Returns one schema that fits every batch, with verl's usual columns first."""
        *earlier, last = self._schemas
        # Earlier batches may hold as text the golds that the last holds as lists.
        earlier = [_with_field_type(last, schema, "reward_model", "ground_truth") for schema in earlier]
        if self._has_text_index:
            earlier = [_with_field_type(last, schema, "extra_info", "index") for schema in earlier]
        with _explain_arrow_errors():
            schema = pa.unify_schemas([*earlier, last], promote_options="permissive")
        order = {name: rank for rank, name in enumerate(_FIRST_COLUMNS)}
        return pa.schema(sorted(schema, key=lambda column: order.get(column.name, len(order))))

    def _read_batches(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yields the batches in the scratch file, each converted to the schema."""
        self._scratch.seek(0)
        for _ in self._schemas:
            table = pickle.load(self._scratch)  # our own unnamed file
            if set(table.schema) == set(schema):
                yield table.select(schema.names)
            else:
                yield pa.Table.from_pylist(self._unify_types(table.to_pylist()), schema=schema)


def _with_field_type(model: pa.Schema, schema: pa.Schema, column: str, name: str) -> pa.Schema:
    """Returns `schema` with the field `name` of the struct `column` given the type that it has in `model`."""
    fields = [model.field(column).type.field(name) if f.name == name else f for f in schema.field(column).type]
    return schema.set(schema.get_field_index(column), pa.field(column, pa.struct(fields)))


@contextmanager
def _explain_arrow_errors() -> Iterator[None]:
    """Turns Arrow's errors on values that Parquet cannot store into a `UsageError` that names the cure."""
    try:
        yield
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 40) : error.end]
        raise UsageError(f"a text holds half of a character, at the end of {near!r}. Remove that half") from error
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
        raise UsageError(
            f"a column cannot be stored in Parquet ({error}). Give it one type in every row, or remove it"
        ) from error
