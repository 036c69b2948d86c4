"""The episodes as the compressed data that `templates/episodes.js` reads, within a given size."""

import base64
import gzip
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drillyard.release.report.comparison import Comparison
from drillyard.release.report.excerpts import Block, Limits, blocks, clip, faults, figures, opening
from drillyard.storage.behaviour import finite_return

#: They are tried in turn. Only under the last are episodes left out.
LIMITS = (Limits(20_000, 400), Limits(4000, 60), Limits(1500, 24), Limits(700, 12), Limits(300, 6))
#: These bound the browser's work, since repeated text takes next to no space when compressed.
MAX_EPISODES = 40_000
MAX_UNPACKED_BYTES = 24_000_000
_NAME_CHARACTERS = 200
_LINE_CHARACTERS = 1000


@dataclass(frozen=True)
class Packed:
    #: Gzipped JSON in base64.
    data: str = ""
    #: Sentences that say what was cut or left out.
    gaps: Sequence[str] = ()


def pack_episodes(comparison: Comparison, max_bytes: int) -> Packed:
    """As much as fits. Texts are cut first, and then the least important episodes are left out."""
    total = len(comparison.episodes)
    kept: Sequence[int] = range(total)
    if total > MAX_EPISODES:
        kept = _most_important(comparison, MAX_EPISODES)
    tighter = iter(LIMITS)
    limits = next(tighter)
    while kept:
        table = _Table(comparison, kept, limits)
        text = table.json()
        fullness = len(text) / MAX_UNPACKED_BYTES
        if fullness <= 1:
            data = base64.b64encode(gzip.compress(text, compresslevel=5, mtime=0)).decode()
            fullness = len(data) / max(max_bytes, 1)
            if fullness <= 1:
                return Packed(data, [*table.cuts(), *_left_out(len(kept), total)])
        if limits == LIMITS[-1]:
            kept = _most_important(comparison, int(0.97 * len(kept) / fullness))
        limits = next(tighter, limits)
    return Packed(gaps=_left_out(0, total))


def _most_important(comparison: Comparison, count: int) -> list[int]:
    """At most so many episodes, each with all that are shown beside it."""
    kept: set[int] = set()
    for important in comparison.by_importance:
        added = set()
        waiting = [important]
        while waiting:
            index = waiting.pop()
            if index not in kept and index not in added:
                added.add(index)
                waiting += [beside for _, beside in comparison.columns[index]]
        if len(kept) + len(added) > count:
            break
        kept |= added
    return sorted(kept)


def _left_out(kept: int, total: int) -> list[str]:
    if kept == total:
        return []
    return [
        f"{total - kept:,} of {total:,} episodes are left out for want of room. The model's failed "
        "and regressed episodes were kept first, with those that are shown beside them."
    ]


class _Table:
    """A row for each episode. Each text is stored once, and a row holds its number."""

    def __init__(self, comparison: Comparison, kept: Sequence[int], limits: Limits) -> None:
        self._comparison = comparison
        self._limits = limits
        self._row_of = {index: row for row, index in enumerate(kept)}
        self._texts = [""]
        self._text_numbers = {"": 0}
        self._has_cut_text = False
        self._has_cut_turns = False

    def json(self) -> bytes:
        rows = [self._row(index) for index in self._row_of]
        data = {"own": self._comparison.own, "texts": self._texts, "rows": rows}
        return json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()

    def cuts(self) -> Iterator[str]:
        """Sentences that say what `json` has cut."""
        limits = self._limits
        if self._has_cut_text:
            yield f"Texts of more than {limits.characters:,} characters have lost their middle."
        if self._has_cut_turns:
            yield f"Of an episode with more than {limits.turns} turns, only that many are here."

    def _row(self, index: int) -> list[object]:
        """An episode's fields, in the order that `decode` in the script reads them."""
        episode = self._comparison.episodes[index]
        total = finite_return(episode)
        self._has_cut_turns |= len(episode.turns) > self._limits.turns
        return [
            self._text(episode.set, _NAME_CHARACTERS),
            self._text(episode.policy, _NAME_CHARACTERS),
            self._text(episode.scenario, _NAME_CHARACTERS),
            episode.step,
            None if total is None else float(f"{total:.7g}"),
            int(episode.failed),
            int(episode.regressed),
            int(not all(turn.valid for turn in episode.turns)),
            self._text(faults(episode), _LINE_CHARACTERS),
            self._text(figures("Reward", episode.parts), _LINE_CHARACTERS),
            self._text(figures("Metrics", episode.metrics), _LINE_CHARACTERS),
            len(episode.turns),
            list(map(self._block, opening(episode))),
            list(map(self._block, blocks(episode, self._limits.turns))),
            self._columns(index),
        ]

    def _columns(self, index: int) -> list[list[int]]:
        # Distances repeat from group to group, so they compress better than row numbers.
        return [
            [self._text(part, _NAME_CHARACTERS), self._row_of[beside] - self._row_of[index]]
            for part, beside in self._comparison.columns[index]
        ]

    def _block(self, block: Block) -> list[int]:
        characters = self._limits.characters
        self._has_cut_text |= len(block.text) > characters
        return [self._text(text, characters) for text in block]

    def _text(self, text: str, characters: int) -> int:
        """A text's number. A new text is clipped and stored."""
        if text not in self._text_numbers:
            self._text_numbers[text] = len(self._texts)
            self._texts.append(clip(text, characters))
        return self._text_numbers[text]
