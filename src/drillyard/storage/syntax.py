"""What a source file does and imports, and a memo of that, since every run asks about most."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from drillyard.storage.local import LocalBackend
from drillyard.storage.records.manifest import digest_of

_FILE = "syntax.json"


class Syntax(BaseModel):
    #: Of the file's bytes, and of the code that has read them.
    source: str
    #: Of what it does. Comments, docstrings, layout and imports for type checkers are left out.
    digest: str
    #: Each module as it is written, and the name that is taken from it, if any.
    imports: list[tuple[str, str]]


_ENTRIES = TypeAdapter(dict[str, Syntax])


class SyntaxMemo:
    """Parses a module unless the home has its syntax for the very same bytes."""

    def __init__(self) -> None:
        self._home: Path | None = None
        self._entries: dict[str, Syntax] | None = None
        self._has_news = False

    def keep_in(self, home: Path) -> None:
        """Only a process's first home counts, since the process then knows the answers."""
        self._home = self._home or home

    def of(self, module: str, path: Path) -> Syntax:
        if self._entries is None:
            self._entries = self._load()
        data = path.read_bytes()
        source = hashlib.sha256(_reader() + data).hexdigest()
        known = self._entries.get(module)
        if known and known.source == source:
            return known
        tree = ast.parse(data)
        imports = list(_strip_and_find_imports(tree))
        digest = digest_of(ast.dump(tree, annotate_fields=False))
        self._entries[module] = Syntax(source=source, digest=digest, imports=imports)
        self._has_news = True
        return self._entries[module]

    def save(self) -> None:
        """Writes what is new, if the home exists and can be written to."""
        if self._has_news and self._entries and self._home and self._home.is_dir():
            self._has_news = False
            with suppress(OSError):
                LocalBackend(self._home).write(_FILE, _ENTRIES.dump_json(dict(self._entries)))

    def _load(self) -> dict[str, Syntax]:
        if self._home:
            with suppress(OSError, ValidationError):
                return _ENTRIES.validate_json((self._home / _FILE).read_bytes())
        return {}


SYNTAX = SyntaxMemo()


@cache
def _reader() -> bytes:
    """All that a file's syntax depends on besides its bytes."""
    return hashlib.sha256(sys.version.encode() + Path(__file__).read_bytes()).digest()


def _strip_and_find_imports(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Takes out the statements that never run, and gives what the others import."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, "") for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = "." * node.level + (node.module or "")
        yield from ((module, alias.name) for alias in node.names)
    for part in ("body", "orelse", "finalbody", "handlers", "cases"):
        if hasattr(node, part):
            statements = [statement for statement in getattr(node, part) if _runs(statement)]
            setattr(node, part, statements)
            for statement in statements:
                yield from _strip_and_find_imports(statement)


def _runs(statement: ast.AST) -> bool:
    match statement:
        case ast.Expr(value=ast.Constant()) | ast.If(test=ast.Name("TYPE_CHECKING"), orelse=[]):
            return False
    return True
