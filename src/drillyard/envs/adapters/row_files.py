"""CSV, JSON Lines, JSON and Parquet files as people save them, within limits."""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import date, time
from decimal import Decimal
from itertools import chain, islice
from pathlib import Path
from typing import Any

from drillyard.errors import InputError

MAX_ROWS = 1_000_000
MAX_ROW_CHARACTERS = 1024**2
#: Counted after unpacking, since a small Parquet file can hold far more.
MAX_CHARACTERS = 256 * 1024**2
MAX_DEPTH = 20

Row = dict[str, Any]
#: A row, after its place in the file: "line 7" or "row 7".
Placed = tuple[str, Row]

_DELIMITERS = ",;\t|"
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_TRUTH = {"true": True, "false": False}


def read_rows(path: Path, limit: int | None = None) -> list[Placed]:
    """Errors name the place but not the file."""
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise InputError(f"Only {', '.join(_READERS)} files can be read. Save it as one of them.")
    rows = list(within_limits(islice(_READERS[suffix](path), limit)))
    if not rows:
        raise InputError("It holds no rows.")
    return rows


def odd_cells(rows: Sequence[Placed]) -> Iterator[str]:
    """One cell such as n/a keeps a column of numbers from being one, and a reward would then fail in silence."""
    for name in rows[0][1]:
        texts = [(place, value) for place, row in rows if isinstance(value := row.get(name), str)]
        numbers = sum(type(row.get(name)) in (int, float) for _, row in rows)
        odd = texts if numbers else [(place, text) for place, text in texts if not _NUMBER.fullmatch(text)]
        if odd and 2 * len(odd) < len(texts) + numbers:
            effect = "stays text" if numbers else "makes the whole column text"
            yield f"{name} holds mostly numbers, but {odd[0][0]} has {odd[0][1][:40]!r}, which {effect}."


def within_limits(rows: Iterator[Placed]) -> Iterator[Placed]:
    total = 0
    for count, (place, row) in enumerate(rows, 1):
        try:
            text = row_text(row)
            text.encode()
        except TypeError as error:
            raise InputError(f"{place} holds {error}, and only text and numbers can be used. Drop it.") from None
        except RecursionError:
            raise _too_deep(place) from None
        except UnicodeError:
            raise InputError(f"{place} holds half of a surrogate pair, which is no text. Repair the row.") from None
        if len(text) > MAX_ROW_CHARACTERS:
            raise _too_long(place)
        if text.count("[") + text.count("{") > MAX_DEPTH and _deeper(row, MAX_DEPTH):
            raise _too_deep(place)
        total += len(text)
        if count > MAX_ROWS or total > MAX_CHARACTERS:
            raise InputError(
                f"At {place} it passes the limit of {MAX_ROWS:,} rows or {MAX_CHARACTERS:,} characters. "
                "Set env.options.limit to read fewer rows."
            )
        yield place, row


def row_text(row: Any) -> str:
    return json.dumps(row, ensure_ascii=False, default=_plain)


def _plain(value: object) -> str | float:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return float(value)
    raise TypeError(f"a value of type {type(value).__name__}")


def _deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    return depth == 0 or any(_deeper(item, depth - 1) for item in (value.values() if type(value) is dict else value))


def _too_long(place: str) -> InputError:
    return InputError(f"{place} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it.")


def _too_deep(place: str) -> InputError:
    return InputError(f"{place} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Line ends become \n inside quoted cells too, so that a prompt and its split do not depend on who saved it.
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace" if wide else "surrogateescape") as text:
        for number, line in enumerate(text, 1):
            if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
                raise InputError(f'line {number} is not UTF-8 text. Save the file as UTF-8 ("CSV UTF-8" in Excel).')
            yield line.lstrip("\ufeff")


def _parsed(text: str, line: int) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> Row:
        if len(row := dict(pairs)) < len(pairs):
            twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"The row at or after line {line} sets {twice} twice. Keep one.")
        return row

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except RecursionError:
        raise _too_deep(f"line {line}") from None
    except json.JSONDecodeError as error:
        place = f"line {line + error.lineno - 1}"
        raise InputError(f"{place} is not JSON: {error.msg} at column {error.colno}. Write an object a line.") from None
    except ValueError:
        raise InputError(f"line {line} holds a number that is too long. Put it in quotes.") from None


def _json(path: Path) -> Iterator[Placed]:
    lines = enumerate(_lines(path), 1)
    first = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    values: Iterator[tuple[str, Any]]
    if first[1].lstrip().startswith("["):
        listed = _parsed(first[1] + "".join(line for _, line in lines), first[0])
        values = ((f"row {number}", value) for number, value in enumerate(listed, 1))
    else:
        values = ((f"line {n}", _parsed(line.strip(), n)) for n, line in chain([first], lines) if line.strip())
    for place, value in values:
        if not isinstance(value, dict):
            raise InputError(f'{place} is not an object. Write each row as {{"prompt": ...}}.')
        if value:
            yield place, value


def _csv(path: Path) -> Iterator[Placed]:
    records = _records(path)
    _, header, delimiter = next(records, ("", [""], ","))
    names = [name.strip() for name in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"The header names {twice[0]} twice. Rename one.")
    rows: list[Placed] = []
    for place, cells, _ in islice(records, MAX_ROWS + 1):
        # Unnamed columns are a spreadsheet's padding, or the row numbers that pandas writes first.
        stray = any(cell.strip() and not name for name, cell in zip([*names[1:], *[""] * len(cells)], cells[1:]))  # noqa: B905
        if stray or any(names[len(cells) :]):
            raise InputError(
                f"{place} has {len(cells)} cells, and the header names {', '.join(filter(None, names))[:200]}. "
                f"Put the header first, and quote each cell that holds {delimiter!r} or a line break."
            )
        rows.append((place, {name: _trimmed(cell) for name, cell in zip(names, cells, strict=False) if name}))
    for name in filter(None, names):
        _type_column([row for _, row in rows if row[name] is not None], name, decimal_comma=delimiter == ";")
    return iter(rows)


def _trimmed(cell: str) -> str | None:
    """Space around one word is a slip of the keyboard; in longer text it may be meant."""
    words = cell.split(maxsplit=1)
    return cell if len(words) > 1 else next(iter(words), None)


def _records(path: Path) -> Iterator[tuple[str, list[str], str]]:
    """The place and the cells of each row that has any, and the delimiter."""
    first = next((line for line in _lines(path) if line.strip(f'{_DELIMITERS} "\n')), "")
    declared = re.fullmatch(r"sep=(.)\n", first)
    unquoted = re.sub(r'"[^"]*"', "", first)
    delimiter = declared[1] if declared else max("\t" if path.suffix == ".tsv" else _DELIMITERS, key=unquoted.count)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader, start = csv.reader(_lines(path), delimiter=delimiter, strict=True, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and not (declared and cells[0] == "sep="):
                yield f"line {start}", cells, delimiter
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_long(f"line {start}") from None
        raise InputError(f'line {start} has a quote out of place ({error}). Inside a quoted cell, write "".') from None


def _type_column(rows: list[Row], name: str, decimal_comma: bool) -> None:
    """As `datasets` would, except that 007 stays text."""

    def spelt(row: Row) -> str:
        return row[name].strip().replace(",", ".") if decimal_comma else row[name].strip()

    if all(_NUMBER.fullmatch(spelt(row)) for row in rows):
        for row in rows:
            row[name] = json.loads(spelt(row))
    elif all(spelt(row).lower() in _TRUTH for row in rows):
        for row in rows:
            row[name] = _TRUTH[spelt(row).lower()]


def _parquet(path: Path) -> Iterator[Placed]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        rows = (row for batch in pq.ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            if any(value is not None for value in row.values()):
                yield f"row {number}", row
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"It is not a whole Parquet file ({error}). Write it again.") from None


_READERS: dict[str, Callable[[Path], Iterator[Placed]]] = {
    ".csv": _csv,
    ".tsv": _csv,
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
}
