"""A model card in the Hub's form, with nothing in it but what the evidence records."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from drillyard.lineage.dossier import Dossier
from drillyard.models.base import PinnedBase
from drillyard.registry.promotions import Move
from drillyard.steps.fidelity import Fidelity
from drillyard.steps.publish import FIDELITY
from drillyard.steps.scenarios import TRAIN
from drillyard.steps.scoreboard import SCORES, Scoreboard, is_headline
from drillyard.steps.train import SUMMARY, TrainingSummary


def model_card(dossier: Dossier, moves: Sequence[Move]) -> str:
    version, train = dossier.version, dossier.steps["train"]
    board = dossier.load(Scoreboard, "publish", SCORES)
    method = "trained with GRPO" if _used_grpo(dossier) else "fine-tuned"
    sections = [
        f"---\n{yaml.safe_dump(_metadata(dossier, board), sort_keys=False)}---",
        f"# {_text(version.name)}, version {version.number}",
        f"{_text(_public_name(train.base))}, {method} by Drillyard to act in {_text(train.env_name)}.",
        "## Results",
        *_results(board),
        "## Promotion",
        _promotion(version.number, moves),
        "## How it was made",
        _table(["Fact", "Value"], _facts(dossier)),
        "## Use and limits",
        "\n".join(f"- {line}" for line in _limits(dossier, board)),
    ]
    return "\n\n".join(sections) + "\n"


def _metadata(dossier: Dossier, board: Scoreboard) -> dict[str, object]:
    train = dossier.steps["train"]
    result = {
        "task": {"type": "reinforcement-learning"},
        "dataset": {"name": f"{train.env_name}, held-out scenarios", "type": train.env_name},
        "metrics": [{"type": "mean_reward", "value": round(board.heldout[board.subject].mean or 0.0, 4)}],
    }
    return {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        **({"base_model": train.base.source} if train.base and train.base.kind == "hub" else {}),
        "tags": ["drillyard", *(("grpo", "reinforcement-learning") if _used_grpo(dossier) else ("sft",))],
        "model-index": [{"name": dossier.version.name, "results": [result]}],
    }


def _results(board: Scoreboard) -> list[str]:
    rows = [
        ["this model" if name == board.subject else name, s, board.differences.get(name, ""), f"{s.invalid_rate:.0%}"]
        for name, s in board.heldout.items()
        if is_headline(name)
    ]
    parts = [
        f"Mean return on {board.heldout[board.subject].n} held-out scenarios, with 95% intervals. Leads are paired by "
        "scenario. `trained` is this model before merging, `start` is the policy before GRPO, and `blind` is the best "
        "scripted policy that ignores the state.",
        _table(["Policy", "Return", "This model's lead", "Invalid actions"], rows),
    ]
    if whole := board.episodes.get(board.subject):
        parts.append(_table([f"Over {whole.n} whole episodes", "Mean"], {"return": whole, **whole.metrics}.items()))
    return parts


def _promotion(number: int, moves: Sequence[Move]) -> str:
    lines = []
    for move in moves:
        if move.version == number:
            how = {"promote": "by the gate", "force": "by force, without the gate", "rollback": "by a rollback"}
            lines += [f"- {move.at}: made champion {how[move.kind]}.", *(f"  - {_text(r)}" for r in move.reasons)]
        elif move.previous == number:
            lines.append(
                f"- {move.at}: {'rolled back to' if move.kind == 'rollback' else 'replaced by'} version {move.version}."
            )
    return "\n".join(lines) or "This version had not been promoted when the card was made."


def _facts(dossier: Dossier) -> list[tuple[str, object]]:
    train, recipe = dossier.steps["train"], dossier.steps["train"].recipe or {}
    summary, settings = dossier.load(TrainingSummary, "train", SUMMARY), recipe["train"]
    trained = f"LoRA of rank {settings['lora']['rank']}" if settings["lora"] else "all weights"
    adapter = train.base and train.base.adapter
    facts = {
        "Base model": train.base and f"{_public_name(train.base)} at {train.base.revision}",
        "Adapter that training started from": adapter and f"{_public_name(adapter)} at {adapter.revision}",
        "Warm start": summary.warm_start_losses and f"{len(summary.warm_start_losses)} supervised steps",
        "Continued from": train.parent and f"version {train.parent.version}",
        "Training": f"{summary.steps} steps of {settings['scenarios_per_step']} scenarios by {settings['group_size']} "
        f"rollouts, {trained}, in {summary.precision} on {summary.device}",
        "Training scenarios": f"{len(dossier.scenarios(TRAIN))}, seed {recipe['seed']}",
        "Merge": f"{recipe['publish']['dtype']}; {dossier.load(Fidelity, 'publish', FIDELITY).drift:.4f} nats a token "
        "from the trained weights",
        "Drillyard": f"{train.toolchain.drillyard} {train.toolchain.commit or ''}".strip(),
        "MLflow run": dossier.version.run_id,
        "Digest of the files": dossier.version.digest,
        "Head of its chain": dossier.version.statement,
    }
    return [(name, value) for name, value in facts.items() if value]


def _limits(dossier: Dossier, board: Scoreboard) -> Iterable[str]:
    train, recipe = dossier.steps["train"], dossier.steps["train"].recipe or {}
    yield "It was measured in this one environment, with that environment's prompts. Nothing else was tested."
    grammar = "under the grammar of each turn's actions" if recipe["decoding"]["grammar"] else "without a grammar"
    yield f"It was judged with greedy decoding, {grammar}. `decoding.json` holds the settings."
    if (invalid := board.unconstrained_invalid_rate.get(board.subject)) is not None:
        yield f"Without the grammar, {invalid:.0%} of its actions were invalid in a sample of the held-out scenarios."
    for finding, reason in train.waivers.items():
        yield f"The reward check's {_text(finding)} was waived: {_text(reason)}"
    yield "The base model's licence applies."
    yield f"`drillyard audit {dossier.version.uri}` verifies its origin, given access to its registry and store."


def _used_grpo(dossier: Dossier) -> bool:
    return dossier.load(TrainingSummary, "train", SUMMARY).steps > 0


def _public_name(source: PinnedBase | None) -> str:
    """A card may be published, and a folder's path is private."""
    return "" if source is None else source.source if source.kind == "hub" else Path(source.source).name


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [columns, ["---"] * len(columns), *([_text(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(words: str) -> str:
    """Names and reasons come from users, and must not become markup."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(words.split()))
