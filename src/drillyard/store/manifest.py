"""The record of one finished computation, and the base of every stored record."""

import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from drillyard.errors import InputError, ServiceError

FORMAT = 1


def digest_of(value: Any) -> str:
    """SHA-256 of a JSON value. The order of keys does not count."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def require_known_format(version: object, place: object) -> None:
    if version != FORMAT:
        raise InputError(f"{place} has format {version}, and this Drillyard reads format {FORMAT}. Upgrade Drillyard.")


class Record(BaseModel):
    """A versioned JSON document."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT

    def encode(self) -> bytes:
        return self.model_dump_json(indent=2).encode()

    @classmethod
    def decode(cls, data: bytes, place: object) -> Self:
        try:
            require_known_format(Record.model_validate_json(data).format, place)
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise ServiceError(f"{place} is damaged ({error.errors()[0]['msg']}). Restore or delete it.") from error


class FileEntry(BaseModel):
    model_config = ConfigDict(frozen=True)

    sha256: str
    size: int

    @classmethod
    def of(cls, path: Path) -> Self:
        with path.open("rb") as file:
            return cls(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=path.stat().st_size)


def describe_folder(folder: Path) -> dict[str, FileEntry]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): FileEntry.of(path) for path in files}


def digest_files(files: dict[str, FileEntry]) -> str:
    return digest_of({name: entry.sha256 for name, entry in files.items()})


class Manifest(Record):
    kind: str
    key: str
    #: Everything that the computation depended on; the key is made from it.
    inputs: dict[str, Any]
    files: dict[str, FileEntry]
    created: str
    seconds: float

    @field_validator("files")
    @classmethod
    def _inside_the_folder(cls, files: dict[str, FileEntry]) -> dict[str, FileEntry]:
        if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in files):
            raise ValueError("a file name leads outside its folder")
        return files

    @property
    def digest(self) -> str:
        """Follows from the files' names and contents alone."""
        return digest_files(self.files)

    @property
    def folder(self) -> str:
        # The digest keeps two racing writers of one key from mixing their files.
        return f"{self.kind}/{self.key}/{self.digest[:12]}"

    def under(self, part: str) -> dict[str, FileEntry]:
        """One file, one subfolder, or with "" everything."""
        return {name: entry for name, entry in self.files.items() if not part or f"{name}/".startswith(f"{part}/")}

    def digest_under(self, part: str) -> str:
        return digest_files({name.removeprefix(part): entry for name, entry in self.under(part).items()})
