"""Pinning the base model, and bringing its files. Nothing here loads weights."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import BaseModel, ConfigDict

from drillyard.errors import InputError, ServiceError
from drillyard.recipe.settings import ModelSettings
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


class PinnedBase(BaseModel):
    """`revision` is a commit of the Hub, or the digest of a folder's files."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["hub", "folder"]
    source: str
    revision: str


def model_files(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if _MODEL_FILES.fullmatch(name))


def folder_files(folder: Path) -> list[str]:
    paths = (path for pattern in ("*", "additional_chat_templates/*") for path in folder.glob(pattern))
    return model_files(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def folder_digest(folder: Path) -> str:
    return digest_files({name: FileEntry.of(folder / name) for name in folder_files(folder)})


def pin_base(settings: ModelSettings) -> PinnedBase:
    source = settings.base
    if Path(source).is_absolute():
        require_model_folder(Path(source), "model.base")
        return PinnedBase(kind="folder", source=source, revision=folder_digest(Path(source)))
    with _hub_errors(source, settings.revision):
        # Unlike the API's listing, this falls back to the local cache when the Hub is out of reach.
        config = Path(hub.hf_hub_download(source, "config.json", revision=settings.revision))
    _require_plain_weights(config, f"model.base {source}")
    return PinnedBase(kind="hub", source=source, revision=config.parent.name)


def base_folder(base: PinnedBase) -> Path:
    """The pinned files on this machine."""
    if base.kind == "folder":
        require_model_folder(Path(base.source), "model.base")
        if folder_digest(Path(base.source)) != base.revision:
            raise InputError(f"The files in {base.source} have changed since the run began. Start a new run.")
        return Path(base.source)
    with _hub_errors(base.source, base.revision):
        disable_progress_bars()
        patterns = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "model*.safetensors", "README.md"]
        patterns += ["LICEN*", "NOTICE*", "USE_POLICY*"]
        folder = Path(
            hub.snapshot_download(
                base.source, revision=base.revision, allow_patterns=patterns, ignore_patterns=["original/*", "onnx/*"]
            )
        )
    require_model_folder(folder, f"model.base {base.source}")
    return folder


def require_model_folder(folder: Path, setting: str) -> None:
    if not (folder / "config.json").is_file():
        raise InputError(f"{setting}: {folder} is no folder with a config.json. Name a Hugging Face model folder.")
    _require_plain_weights(folder / "config.json", f"{setting} {folder}")
    if not any(folder.glob("model*.safetensors")):
        raise InputError(f"{setting}: {folder} has no model.safetensors. Convert the weights with save_pretrained().")


def _require_plain_weights(config: Path, place: str) -> None:
    try:
        quantised = "quantization_config" in json.loads(config.read_bytes())
    except (TypeError, ValueError) as error:
        raise InputError(f"{place}: its config.json is not a JSON object. Restore the file.") from error
    if quantised:
        raise InputError(
            f"{place} is quantised, and merging into rounded weights loses the training. "
            "Name its 16-bit original, and set model.load_in_4bit: true."
        )


@contextmanager
def _hub_errors(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(f"model.revision is {revision}, which {repo} lacks. Use a branch, tag or commit.") from error
    except hub_errors.GatedRepoError as error:
        raise InputError(f"model.base {repo} is gated. Accept its licence on the Hub, and set HF_TOKEN.") from error
    except (hub_errors.HFValidationError, hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if isinstance(error, hub_errors.HFValidationError) or getattr(response, "status_code", 0) in (401, 403, 404):
            raise InputError(
                f"model.base is {repo}, which is neither a folder nor a model that the Hub will serve. Check the "
                "spelling (such as HuggingFaceTB/SmolLM2-135M-Instruct), or set HF_TOKEN if it is private."
            ) from error
        raise ServiceError(f"The Hugging Face Hub is out of reach, and {repo} is not in the local cache.") from error
