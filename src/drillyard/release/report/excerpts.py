"""An episode in the words that the report shows, cut to a given length."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from drillyard.core.rendering.messages import read_calls
from drillyard.storage.records.transcripts import Exchange, Transcript, is_less

MAX_FIGURES = 24
#: Control characters, and halves of surrogate pairs, which UTF-8 cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_BLANK_LINES = re.compile(r"\n(?:[ \t]*\n){3,}")


class Block(NamedTuple):
    """One labelled part of an episode."""

    #: Its class on the page: `turn` (a heading), `told`, `thought`, `answer`, `result` or `fault`.
    kind: str
    label: str
    text: str


@dataclass(frozen=True)
class Limits:
    """How much of an episode is shown."""

    #: Of each prompt, reasoning and answer.
    characters: int
    turns: int


def clip(text: str, characters: int = 1500) -> str:
    """Printable text. One that is too long loses its middle, since answers stand at the end."""
    if len(text) > characters:
        half = characters // 2
        text = f"{text[:half]} […{len(text) - 2 * half:,} characters left out…] {text[-half:]}"
    return _UNPRINTABLE.sub(_picture, text)


def _picture(match: re.Match[str]) -> str:
    """Unicode's symbol for a control character, or its replacement character."""
    code = ord(match[0])
    return chr(0x2400 + code) if code < 0x20 else "\ufffd"


def opening(episode: Transcript) -> list[Block]:
    """What the player was told before its first answer."""
    return list(_told(episode.turns[0], None)) if episode.turns else []


def blocks(episode: Transcript, count: int) -> list[Block]:
    """What follows the opening, of at most so many turns."""
    turns = episode.turns
    has_several_seats = len({turn.seat for turn in turns}) > 1
    found = []
    for index in _shown_turns(episode, count):
        turn = turns[index]
        heading = [f"Turn {index + 1} of {len(turns)}"] if len(turns) > 1 else []
        if has_several_seats:
            heading.append(turn.seat)
        for name, value in (("reward", turn.reward), ("credit", turn.credit)):
            if value is not None:
                heading.append(f"{name} {value:+.3g}")
        if heading:
            found.append(Block("turn", "", " · ".join(heading)))
        if index:
            found += _told(turn, turns[index - 1])
        found += _answered(turn, is_last=index == len(turns) - 1)
    return found


def _shown_turns(episode: Transcript, count: int) -> list[int]:
    """The last turns, the first invalid one and the first."""
    turns = episode.turns
    kept = set(range(max(0, len(turns) - count // 2), len(turns)))
    invalid = [index for index, turn in enumerate(turns) if not turn.valid]
    kept.update(invalid[:1])
    others = [index for index in range(len(turns)) if index not in kept]
    kept.update(others[: count - len(kept)])
    return sorted(kept)


def _told(turn: Exchange, before: Exchange | None) -> Iterator[Block]:
    # The results of the last calls stand beside those calls.
    prompt = (
        turn.prompt.removeprefix("\n".join(before.results)).lstrip("\n") if before else turn.prompt
    )
    tools = "\n".join(name + signature for name, signature in turn.tools.items())
    parts = {"System": turn.system, "Tools": tools, "Earlier": turn.history, "Prompt": prompt}
    return (Block("told", label, text) for label, text in parts.items() if text)


def _answered(turn: Exchange, *, is_last: bool) -> Iterator[Block]:
    if turn.reasoning:
        yield Block("thought", "Thought", _compact(turn.reasoning))
    calls = read_calls(turn.answer) or ()
    for index, call in enumerate(calls):
        yield Block("answer", "Call", _call_text(call["name"], call["arguments"]))
        yield from (Block("result", "Result", result) for result in turn.results[index : index + 1])
    if not calls:
        yield Block("answer", "Answer", _compact(turn.answer))
    yield from (Block("result", "Result", result) for result in turn.results[len(calls) :])
    if calls and turn.valid and not turn.results and is_last:
        yield Block("turn", "", "No result is on record, since the model was not asked again.")
    if turn.cut_off:
        yield Block("fault", "", "It was cut off at the limit of tokens.")
    if not turn.valid:
        yield Block("fault", "", f"Invalid: {turn.note}" if turn.note else "Invalid.")


def _call_text(name: str, arguments: Mapping[str, object]) -> str:
    given = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    try:
        return f"{name}({', '.join(given)})"
    except RecursionError:  # A model can nest lists without end.
        return f"{name}(…)"


def _compact(text: str) -> str:
    """A model's text, in which white space is named where it would only leave a gap."""
    if text and not text.strip():
        return f"[only white space: {len(text):,} characters]"
    return _BLANK_LINES.sub(lambda gap: f"\n[{gap[0].count(chr(10)) - 1:,} blank lines]\n", text)


def faults(episode: Transcript) -> str:
    """Why an episode counts as failed or regressed. It is empty if the episode is neither."""
    sentences = list(_failures(episode)) if episode.failed else []
    if episode.rival and episode.regressed:
        sentences.append(f"It did worse than {episode.rival.policy}.")
    return " ".join(sentences)


def _failures(episode: Transcript) -> Iterator[str]:
    invalid = sum(not turn.valid for turn in episode.turns)
    if invalid > 1:
        yield f"{invalid:,} answers were invalid."
    elif invalid and len(episode.turns) > 1:  # A single turn shows its own invalidity.
        yield "An answer was invalid."
    if episode.ran_out_of:
        yield f"It ran out of {episode.ran_out_of}."
    if is_less(episode.total, episode.reference):
        whose = "the expert's" if episode.has_expert else "the best,"
        yield f"It earned less than {whose} {episode.reference:.4g}."


def figures(title: str, values: Mapping[str, float | None]) -> str:
    """An episode's reward parts or metrics in one line, without those that do not apply."""
    known = [(name, value) for name, value in values.items() if isinstance(value, int | float)]
    if not known:
        return ""
    shown = [f"{name} {value:.4g}" for name, value in known[:MAX_FIGURES]]
    if len(known) > MAX_FIGURES:
        shown.append(f"and {len(known) - MAX_FIGURES:,} more")
    return f"{title}: {', '.join(shown)}"
