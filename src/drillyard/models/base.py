"""Pinning the base model, and bringing its files. Nothing here loads weights."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from drillyard.errors import InputError
from drillyard.models.files import folder_digest, link_files, model_files, require_model_folder
from drillyard.models.hub import hub_commit, hub_folder
from drillyard.recipe.settings import ModelSettings
from drillyard.store import Manifest, Store, open_store
from drillyard.store.store import key_for

_ARCHIVE = "base"


class PinnedBase(BaseModel):
    """`revision` is a commit of the Hub, or the digest of a folder's files."""

    model_config = ConfigDict(frozen=True)

    kind: Literal["hub", "folder", "s3"]
    source: str
    revision: str
    #: The store's copy, after which nothing reads `source` again.
    archive: Manifest | None = None


def pin_base(settings: ModelSettings, store: Store | None = None) -> PinnedBase:
    """A store that other machines share gets a copy of the files."""
    source = settings.base
    if store and source.startswith("s3://"):
        with store.scratch() as scratch:
            folder = _download(source, scratch)
            return _archived(PinnedBase(kind="s3", source=source, revision=folder_digest(folder)), store, folder)
    if Path(source).is_absolute():
        require_model_folder(Path(source), "model.base")
        base = PinnedBase(kind="folder", source=source, revision=folder_digest(Path(source)))
    elif store and store.find(_ARCHIVE, key_for({"revision": settings.revision})):
        return _archived(PinnedBase(kind="hub", source=source, revision=settings.revision), store)
    else:
        base = PinnedBase(kind="hub", source=source, revision=hub_commit(source, settings.revision))
    return _archived(base, store) if store and "://" in store.backend.locate("") else base


def base_folder(base: PinnedBase, store: Store | None = None, *, weights: bool = True) -> Path:
    """The pinned files on this machine; without `weights`, at least the tokenizer and the configuration."""
    if store and base.archive:
        paths = {name: store.open(base.archive, name) for name in base.archive.files if weights or not _large(name)}
        return paths["config.json"].parent
    if base.kind == "hub":
        return hub_folder(base.source, base.revision, weights=weights)
    require_model_folder(Path(base.source), "model.base")
    if weights and folder_digest(Path(base.source)) != base.revision:
        raise InputError(f"The files in {base.source} have changed since the run began. Start a new run.")
    return Path(base.source)


def tokenizer_folder(settings: ModelSettings) -> Path:
    """The tokenizer and the configuration of a base that no run has pinned."""
    if settings.base.startswith("s3://"):
        raise InputError(f"model.base {settings.base} is read only by a run that trains.")
    if Path(settings.base).is_absolute():
        require_model_folder(Path(settings.base), "model.base")
        return Path(settings.base)
    return hub_folder(settings.base, hub_commit(settings.base, settings.revision), weights=False)


def _large(name: str) -> bool:
    return name.endswith(".safetensors")


def _archived(base: PinnedBase, store: Store, folder: Path | None = None) -> PinnedBase:
    def link(target: Path) -> None:
        link_files(folder or base_folder(base), target)

    return base.model_copy(update={"archive": store.produce(_ARCHIVE, {"revision": base.revision}, link)})


def _download(uri: str, scratch: Path) -> Path:
    parent, _, name = uri.rstrip("/").rpartition("/")
    if parent == "s3:/":
        raise InputError(f"model.base is the bucket {uri}. Name a folder in it, such as s3://{name}/my-model.")
    backend = open_store(parent, scratch).backend
    files = model_files(key.removeprefix(f"{name}/") for key in backend.keys(name))
    if "config.json" not in files:
        raise InputError(f"model.base {uri} has no config.json. Name a Hugging Face model folder.")
    for file in files:
        backend.download(f"{name}/{file}")
    require_model_folder(backend.mirror(name), f"model.base {uri}")
    return backend.mirror(name)
