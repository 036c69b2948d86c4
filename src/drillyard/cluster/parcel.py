"""A recipe and the user's files, as two pipeline parameters."""

import base64
import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drillyard.errors import InputError
from drillyard.models.files import folder_digest, link_files, require_model_folder
from drillyard.progress import say
from drillyard.recipe import Recipe, builtin_recipes
from drillyard.runs.resolve import user_files
from drillyard.store import Store

# Kubeflow repeats its parameters inside single command-line arguments, which Linux limits to 128 KiB.
MAX_INLINE_BYTES = 24 * 1024
MAX_RECIPE_BYTES = 16 * 1024
UPLOADS = "uploads"
_STORED, _ARCHIVE = "store:", "files.zip"


@dataclass(frozen=True)
class Parcel:
    #: A built-in recipe's name, or a recipe's text.
    recipe: str
    #: A ZIP file in base 64, the key of one in the store, or nothing.
    files: str = ""

    def unpack(self, folder: Path, store: Store) -> str:
        """What `load_recipe` takes."""
        if self.recipe in builtin_recipes():
            return self.recipe
        folder.mkdir()
        if self.files:
            zipfile.ZipFile(self._archive(store)).extractall(folder)
        (folder / ".recipe.yaml").write_text(self.recipe, encoding="utf-8")
        return str(folder / ".recipe.yaml")

    def _archive(self, store: Store) -> Path | io.BytesIO:
        if not self.files.startswith(_STORED):
            return io.BytesIO(base64.b64decode(self.files))
        if (manifest := store.find(UPLOADS, self.files.removeprefix(_STORED))) is None:
            raise InputError(f"The recipe's files are not in {store.backend.locate(UPLOADS)}. Send the recipe again.")
        return store.open(manifest, _ARCHIVE)


def pack(recipe: Recipe, store: Callable[[], Store]) -> Parcel:
    """The store is opened only for what is too large for a parameter. Equal input gives an equal parcel."""
    settings, files = recipe.model_dump(mode="json", exclude_unset=True), ""
    if paths := sorted(set(user_files(recipe).values())):
        named = [Path(entry) for entry in recipe.env.files]
        root = Path(os.path.commonpath([path.parent for path in paths + named]))
        folders = {parent for path in paths for parent in path.parents if parent.is_relative_to(root) and parent.name}
        known = {*paths, *named, *folders}
        settings["env"] = _relative(settings["env"], set(map(str, known)), root)
        files = _sent(_zipped(sorted(known - {root}), root), store)
    if (base := Path(recipe.model.base)).is_absolute():
        settings["model"]["base"] = _reachable(base, store)
    text = inert_json(settings)
    if len(text.encode()) > MAX_RECIPE_BYTES:
        raise InputError(f"Kubeflow takes a recipe of up to {MAX_RECIPE_BYTES // 1024} KiB. Move long text to a file.")
    return Parcel(text, files)


def inert_json(value: Any) -> str:
    """JSON that is YAML too, and in which Kubeflow, Argo and Kubernetes find no [[x]], {{x}} or $(x) to expand."""
    text = json.dumps(value, indent=1, ensure_ascii=False)
    unsafe = r"(?<=\{)\{|(?<=\[)\[|\$|[\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]"
    return re.sub(unsafe, lambda match: f"\\u{ord(match[0]):04x}", text)


def _relative(value: Any, known: set[str], root: Path) -> Any:
    """Each mention of a travelling file, as `path` or `path:name`, from the folder that it will be unpacked in."""
    if isinstance(value, dict):
        return {key: _relative(item, known, root) for key, item in value.items()}
    if isinstance(value, list):
        return [_relative(item, known, root) for item in value]
    if isinstance(value, str) and (value in known or value.rpartition(":")[0] in known):
        return f"./{Path(value).relative_to(root).as_posix()}"
    return value


def _zipped(paths: list[Path], root: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in paths:
            name = path.relative_to(root).as_posix()
            # ZipInfo leaves the time out.
            entry, data = (f"{name}/", b"") if path.is_dir() else (name, path.read_bytes())
            archive.writestr(zipfile.ZipInfo(entry), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _sent(archive: bytes, store: Callable[[], Store]) -> str:
    if len(archive) <= MAX_INLINE_BYTES:
        return base64.b64encode(archive).decode()
    say(f"The recipe's files exceed {MAX_INLINE_BYTES // 1024} KiB, so they go through the store.")
    inputs = {"archive": hashlib.sha256(archive).hexdigest()}
    return _STORED + store().produce(UPLOADS, inputs, lambda folder: (folder / _ARCHIVE).write_bytes(archive)).key


def _reachable(base: Path, store: Callable[[], Store]) -> str:
    if not base.exists():
        say(f"model.base is {base}, which is not on this machine, so the image must hold it.")
        return str(base)
    require_model_folder(base, "model.base")

    def link(folder: Path) -> None:
        say(f"Uploading {base} to the store.")
        link_files(base, folder)

    opened = store()
    return opened.backend.locate(opened.produce(UPLOADS, {"model": folder_digest(base)}, link).folder)
