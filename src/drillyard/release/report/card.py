"""A model card in the Hub's form, with nothing in it but what the evidence records."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import EvalResult, ModelCardData

from drillyard.core.recipe.tasks import TaskKey
from drillyard.release.lineage.metadata import VersionMetadata
from drillyard.storage.records.drift import DRIFT, Drift
from drillyard.storage.records.explanation import Explanation
from drillyard.storage.records.gate_settings import GateSettings
from drillyard.storage.records.merge import FIDELITY, Fidelity
from drillyard.storage.records.plan import PinnedBase
from drillyard.storage.records.promotion import Move
from drillyard.storage.records.provenance import Provenance
from drillyard.storage.records.scenarios import TRAIN
from drillyard.storage.records.scores import SCORES, Scoreboard, is_headline
from drillyard.storage.records.training import SUMMARY, TrainingSummary


class _Method(NamedTuple):
    """How a card speaks of a way of training."""

    words: str
    tags: tuple[str, ...]


_METHODS = {
    "grpo": _Method("trained with GRPO", ("grpo", "reinforcement-learning")),
    "ranking": _Method("trained on ranked answers", ("reinforcement-learning",)),
    "dagger": _Method("trained with DAgger", ("imitation-learning",)),
    "sft": _Method("fine-tuned", ("sft",)),
}
_MADE_CHAMPION = {
    "promote": "by the gate",
    "force": "by force, without the gate",
    "rollback": "by a rollback",
}


def model_card(
    metadata: VersionMetadata, moves: Sequence[Move], verdict: Explanation | None
) -> str:
    version = metadata.version
    train = metadata.steps["train"]
    keys = metadata.steps["publish"].task_results
    boards = {key: metadata.load(Scoreboard, "publish", SCORES, key) for key in keys}
    tasks = ", ".join(key or train.env_name for key in train.trained_keys)
    base = _escaped(_public_name(train.base))
    sections = [
        f"---\n{_front_matter(metadata, boards).to_yaml()}\n---",
        f"# {_escaped(version.name)}, version {version.number}",
        f"{base}, {_method(metadata).words} by Drillyard to act in {_escaped(tasks)}.",
        *([f"**{_escaped(verdict.headline)}**"] if verdict else []),
        "## Results",
        *(part for key, board in boards.items() for part in _results(train, key, board)),
        "## Promotion",
        _promotion(version.number, moves),
        "## How it was made",
        _table(["Fact", "Value"], _facts(metadata)),
        "## Use and limits",
        "\n".join(f"- {line}" for line in _limits(metadata, boards)),
    ]
    return "\n\n".join(sections) + "\n"


def _front_matter(metadata: VersionMetadata, boards: Mapping[TaskKey, Scoreboard]) -> ModelCardData:
    train = metadata.steps["train"]
    results = [
        EvalResult(
            task_type="reinforcement-learning",
            dataset_name=f"{key or train.env_name}, held-out scenarios",
            dataset_type=key or train.env_name,
            metric_type="mean_reward",
            metric_value=round(board.heldout[board.subject].mean or 0.0, 4),
        )
        for key, board in boards.items()
    ]
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        base_model=train.base.source if train.base and train.base.kind == "hub" else None,
        tags=["drillyard", *_method(metadata).tags],
        model_name=metadata.version.name,
        eval_results=results,
    )


def _results(train: Provenance, key: TaskKey, board: Scoreboard) -> Iterator[str]:
    if key:
        yield f"### {_escaped(key)}{'' if key in train.trained_keys else ', not trained on'}"
    measured = (
        f"Mean return on {board.heldout[board.subject].n} held-out scenarios, with 95% intervals."
    )
    if key == train.trained_keys[0]:
        measured += (
            " Gains are paired by scenario. `trained` is this model before merging, `start` is the "
            "policy after any warm start, and `blind` is the best scripted policy that ignores the "
            "state."
        )
    yield measured
    rows = []
    for name in filter(is_headline, board.heldout):
        score = board.heldout[name]
        label = "this model" if name == board.subject else name
        rows.append([label, score, board.differences.get(name, ""), f"{score.invalid_rate:.0%}"])
    yield _table(["Policy", "Return", "This model's gain", "Invalid actions"], rows)

    whole = board.episodes.get(board.subject)
    if whole:
        means = {"return": whole, **whole.metrics}
        yield _table([f"Over {whole.n} whole episodes", "Mean"], means.items())


def _promotion(number: int, moves: Sequence[Move]) -> str:
    lines = []
    for move in moves:
        if move.version == number:
            lines.append(f"- {move.at}: made champion {_MADE_CHAMPION[move.kind]}.")
            lines += [f"  - {_escaped(reason)}" for reason in move.reasons]
        elif move.previous == number:
            ended = "rolled back to" if move.kind == "rollback" else "replaced by"
            lines.append(f"- {move.at}: {ended} version {move.version}.")
    return "\n".join(lines) or "This version had not been promoted when the card was made."


def _facts(metadata: VersionMetadata) -> Iterator[tuple[str, object]]:
    train = metadata.steps["train"]
    recipe = train.recipe or {}
    summary = metadata.load(TrainingSummary, "train", SUMMARY)
    if train.base:
        yield "Base model", _pinned_name(train.base)
    if train.base and train.base.adapter:
        yield "Adapter that training started from", _pinned_name(train.base.adapter)
    if summary.warm_start_losses:
        yield "Warm start", f"{len(summary.warm_start_losses)} supervised steps"
    if train.parent:
        yield "Continued from", f"version {train.parent.version}"

    settings = recipe["train"]
    trained = f"LoRA of rank {settings['lora']['rank']}" if settings["lora"] else "all weights"
    training = (
        f"{summary.steps} steps of {settings['scenarios_per_step']} scenarios by "
        f"{settings['group_size']} rollouts, {trained}, in {summary.precision} on {summary.device}"
    )
    yield "Training", training
    for key in train.trained_keys:
        drawn = f"{len(metadata.scenarios(TRAIN, key))}, seed {recipe['seed']}"
        if key:
            drawn += f", weight {recipe['tasks'][key]['weight']:g}"
        yield f"Training scenarios of {key}" if key else "Training scenarios", drawn

    fidelities = [metadata.load(Fidelity, "publish", FIDELITY, key) for key in train.trained_keys]
    fidelity = max(fidelities, key=lambda fidelity: fidelity.drift)
    dtype = fidelity.dtype or recipe["publish"]["dtype"]
    yield "Merge", f"{dtype}; {fidelity.drift:.4f} nats a token from the trained model"
    yield "Drillyard", f"{train.toolchain.drillyard} {train.toolchain.commit or ''}".strip()
    yield "MLflow run", metadata.version.run_id
    yield "Digest of the files", metadata.version.digest
    yield "Head of its chain", metadata.version.statement


def _limits(metadata: VersionMetadata, boards: Mapping[TaskKey, Scoreboard]) -> Iterator[str]:
    train = metadata.steps["train"]
    recipe = train.recipe or {}
    measured = "It was measured in this one environment, with that environment's prompts."
    if len(train.trained_keys) > 1:
        measured = "It was measured on these tasks, each with its own prompts."
    guarded = GateSettings.of(recipe).evaluations
    if guarded:
        names = ", ".join(_escaped(task.name) for task in guarded)
        yield f"{measured} Its recipe's gate also plays: {names}."
    else:
        yield f"{measured} No other task was scored."
    if DRIFT in metadata.steps["evaluate"].result.files:
        yield str(metadata.load(Drift, "evaluate", DRIFT, train.trained_keys[0]))

    grammar = "without a grammar"
    if recipe["decoding"]["grammar"]:
        grammar = "under the grammar of each turn's actions"
    yield f"It was judged with greedy decoding, {grammar}. `decoding.json` holds the settings."
    for key, board in boards.items():
        invalid = board.unconstrained_invalid_rate.get(board.subject)
        scenarios = f"held-out scenarios of {_escaped(key)}" if key else "held-out scenarios"
        if invalid is not None:
            yield f"Without the grammar, {invalid:.0%} of its actions on {scenarios} were invalid."
    if recipe["promote"].get("grammar_only"):
        yield "Its recipe states that it is only ever served under the grammar."

    for finding, reason in train.waivers.items():
        yield f"The reward check's {_escaped(finding)} was waived: {_escaped(reason)}"
    yield "The base model's licence applies."
    yield (
        f"`drillyard audit {metadata.version.uri}` verifies its origin, "
        "given access to its registry and store."
    )


def _method(metadata: VersionMetadata) -> _Method:
    summary = metadata.load(TrainingSummary, "train", SUMMARY)
    return _METHODS[summary.method if summary.steps else "sft"]


def _public_name(model: PinnedBase | None) -> str:
    """A model's name without its path. A card may be published, and a folder's path is private."""
    if model is None:
        return ""
    return model.source if model.kind == "hub" else Path(model.source).name


def _pinned_name(model: PinnedBase) -> str:
    return f"{_public_name(model)} at {model.revision}"


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns)]
    lines += [[_escaped(str(cell)) for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(words: str) -> str:
    """Text for Markdown. Names and reasons come from users, and must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(words.split()))
