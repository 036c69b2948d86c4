"""Parquet and Arrow files, which pyarrow reads."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from drillyard.envs.adapters.formats.rows import Placed, Wanted
from drillyard.errors import InputError

_BATCH = 256
#: Objects with keys of their own in each row. Arrow gives each the keys of all the others, as nulls.
_PADDED = {"arguments", "parameters", "properties"}


def read_parquet(file: IO[bytes], name: str, wanted: Wanted) -> Iterator[Placed]:
    import pyarrow.parquet as pq

    return _rows("Parquet", lambda: pq.ParquetFile(file).iter_batches(_BATCH))


def read_arrow(file: IO[bytes], name: str, wanted: Wanted) -> Iterator[Placed]:
    """The streams that datasets' save_to_disk writes, and Feather files."""
    from pyarrow import ipc

    def batches() -> Iterable[Any]:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            return ipc.open_stream(file)
        reader = ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))

    return _rows("Arrow", batches)


def _rows(kind: str, batches: Callable[[], Iterable[Any]]) -> Iterator[Placed]:
    import pyarrow as pa

    number = 0
    try:
        for batch in batches():
            # pandas saves the index of a frame that was filtered or shuffled.
            fields = [field for field in batch.schema if not field.name.startswith("__index_level_")]
            for start in range(0, len(batch), _BATCH):
                for given in batch.slice(start, _BATCH).to_pylist():
                    number += 1
                    row = {field.name: _as_written(given[field.name], field.type) for field in fields}
                    if any(value is not None for value in row.values()):
                        yield f"row {number}", row
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(f"It is not a whole {kind} file ({error}). Write it again.") from None


def _as_written(value: Any, kind: Any, padded: bool = False) -> Any:
    if isinstance(value, str):
        return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type, padded) for item in value]
    if isinstance(value, dict):
        return {
            key: _as_written(item, kind.field(key).type, padded or key in _PADDED)
            for key, item in value.items()
            if item is not None or not padded
        }
    return value
