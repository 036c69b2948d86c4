"""Which files make up a Hugging Face model folder."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from drillyard.errors import InputError
from drillyard.store.manifest import FileEntry, digest_files

_LICENCES = r"(LICEN[CS]E|NOTICE|USE_POLICY)[^/]*"
_TOKENIZER_FILES = (
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json|merges\.txt|vocab\.txt"
    r"|[^/]+\.(model|tiktoken|jinja)|additional_chat_templates/[^/]+\.jinja"
)
#: What the merged model inherits unchanged.
INHERITED_FILES = re.compile(f"{_TOKENIZER_FILES}|{_LICENCES}")
_MODEL_FILES = re.compile(
    rf"{INHERITED_FILES.pattern}|README\.md|(generation_)?config\.json|model[^/]*\.safetensors(\.index\.json)?"
)


def model_files(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if _MODEL_FILES.fullmatch(name))


def folder_files(folder: Path) -> list[str]:
    paths = (path for pattern in ("*", "additional_chat_templates/*") for path in folder.glob(pattern))
    return model_files(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def folder_entries(folder: Path) -> dict[str, FileEntry]:
    return {name: FileEntry.of(folder / name) for name in folder_files(folder)}


def folder_digest(folder: Path) -> str:
    return digest_files(folder_entries(folder))


def require_model_folder(folder: Path, setting: str) -> None:
    if not (folder / "config.json").is_file():
        raise InputError(f"{setting}: {folder} is no folder with a config.json. Name a Hugging Face model folder.")
    require_plain_weights(folder / "config.json", f"{setting} {folder}")
    if not any(folder.glob("model*.safetensors")):
        raise InputError(f"{setting}: {folder} has no model.safetensors. Convert the weights with save_pretrained().")


def require_plain_weights(config: Path, place: str) -> None:
    try:
        quantised = "quantization_config" in json.loads(config.read_bytes())
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: its config.json is not a JSON object. Restore the file.") from error
    if quantised:
        raise InputError(
            f"{place} is quantised, and merging into rounded weights loses the training. "
            "Name its 16-bit original, and set model.load_in_4bit: true."
        )


def link_files(folder: Path, target: Path) -> None:
    """The store then copies or uploads the model's files without a copy in between."""
    for name in folder_files(folder):
        (target / name).parent.mkdir(exist_ok=True)
        (target / name).symlink_to((folder / name).resolve())
