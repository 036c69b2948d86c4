"""Step 2: scripted policies try the reward before any weights load."""

from dataclasses import replace
from pathlib import Path

from drillyard.checks.examination import Subject, examine
from drillyard.checks.findings import CheckReport
from drillyard.checks.lengths import Window
from drillyard.errors import DrillyardError, InputError, redact, suggest
from drillyard.models.files import INHERITED_FILES, folder_files
from drillyard.steps.context import Context
from drillyard.steps.scenarios import CHECK, HELDOUT, TRAIN, read_scenarios
from drillyard.store import Manifest, Store
from drillyard.store.manifest import FileEntry, digest_files

REPORT = "findings.json"


def check(context: Context, scenarios: Manifest) -> Manifest:
    recipe = context.recipe
    _require_known_roles(context)
    tokenizer = _tokenizer_folder(context)
    inputs = {
        "env": context.env_identity,
        "scenarios": [scenarios.digest_under(name) for name in (CHECK, TRAIN, HELDOUT)],
        "seed": recipe.seed,
        "check": recipe.check.model_dump(),
        "tokenizer": _tokenizer_digest(tokenizer) if isinstance(tokenizer, Path) else None,
        "decoding": recipe.decoding.model_dump(),
        "max_new_tokens": recipe.train.max_new_tokens,
    }

    def build(folder: Path) -> None:
        subject = Subject(
            env=context.env,
            fresh=lambda: replace(context).env,
            played=read_scenarios(context.store, scenarios, CHECK),
            train=read_scenarios(context.store, scenarios, TRAIN),
            heldout=read_scenarios(context.store, scenarios, HELDOUT),
            window=_window(context, tokenizer) if isinstance(tokenizer, Path) else tokenizer,
        )
        (folder / REPORT).write_bytes(examine(subject, recipe.check, recipe.seed).encode())

    return context.store.produce("check", inputs, build)


def read_report(store: Store, manifest: Manifest) -> CheckReport:
    return store.load(CheckReport, manifest, REPORT)


def _require_known_roles(context: Context) -> None:
    roles = set(context.env.seats.values())
    for waiver in context.recipe.check.waive:
        _, slash, role = waiver.partition("/")
        if slash and role not in roles:
            raise InputError(f"check.waive names {waiver}, but {role!r} is no role here. {suggest(role, roles)}")


def _tokenizer_folder(context: Context) -> Path | str:
    """Or why it cannot be had: a reward is worth checking on a machine that cannot reach the model."""
    try:
        return context.tokenizer_folder
    except DrillyardError as error:
        return redact(str(error))


def _tokenizer_digest(folder: Path) -> str:
    names = [name for name in folder_files(folder) if name == "config.json" or INHERITED_FILES.fullmatch(name)]
    return digest_files({name: FileEntry.of(folder / name) for name in names})


def _window(context: Context, folder: Path) -> Window | str:
    from drillyard.models.chat import Chat

    chat = Chat(folder, context.recipe.decoding)
    if chat.context_limit is None:
        return "The model's config.json gives no length. Set decoding.max_context_tokens."
    return Window(chat.context_limit, chat.preamble_tokens + context.recipe.train.max_new_tokens, chat.prompt_length)
