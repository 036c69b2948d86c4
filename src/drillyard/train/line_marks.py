"""Teaching a model to choose from a list, by asking it at the end of each line.

One verdict on a whole list tells a small model little about which words mattered. So at each line's
end it also ranks that line against the average one, and the lines so far against each other. These
questions share the prompt's tokens, and stand where the model never writes.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import fmean

from drillyard.engine.chat import Chat
from drillyard.engine.trie import Tokens, common_prefix
from drillyard.envs.protocol import Turn
from drillyard.envs.rollout.records import news
from drillyard.envs.search.features import MOST_LINES
from drillyard.envs.search.mentions import valued_lines
from drillyard.train.ranking import Mark, as_rows

#: Of each question, beside the turn's own.
WEIGHT = 0.5
#: The word that a line worse than the average should lose to.
_AVERAGE = " no"
_CACHED_TOKENS = 16_384


class LineMarks:
    def __init__(self, chat: Chat, vocabulary_size: int) -> None:
        self._tokenizer = chat.tokenizer
        self._stop = chat.stop_ids[0]
        self._vocabulary_size = vocabulary_size
        self._ends_line = lru_cache(_CACHED_TOKENS)(self._is_line_end)

    def __call__(self, turn: Turn, context: Tokens, values: Mapping[str, float]) -> Iterator[Mark]:
        """The questions on a turn whose answers have those values."""
        ends = self._line_ends(news(turn).splitlines()[-MOST_LINES:], context)
        valued = valued_lines(list(ends.values()), values)
        if not valued:
            return
        by_name = dict(valued.values())
        spelt = self._spell(list(by_name)) | {_AVERAGE: self._encode(_AVERAGE)[:1]}
        if len(set(spelt.values())) < len(spelt):  # The tokenizer does not know these words.
            return
        average = fmean(by_name.values())
        so_far: dict[str, float] = {}
        for place, end in enumerate(ends):
            if place not in valued:
                continue
            name, value = valued[place]
            so_far[name] = value
            questions = [{name: value, _AVERAGE: average}]
            if len(so_far) < len(valued):  # The whole list is the turn's own question.
                questions.append(so_far)
            for question in questions:
                if len(set(question.values())) > 1:
                    yield self._mark(context[:end], spelt, question)

    def _mark(
        self, context: Tokens, spelt: Mapping[str, Tokens], values: Mapping[str, float]
    ) -> Mark:
        rows = as_rows({name: spelt[name] for name in values}, self._vocabulary_size).values()
        return Mark(
            tuple(replace(row, context=context) for row in rows),
            tuple(WEIGHT * value for value in values.values()),
        )

    def _line_ends(self, lines: Sequence[str], context: Tokens) -> dict[int, str]:
        """The lines that the template has left as they are, by where their tokens end."""
        waiting = [line.strip() for line in lines if line.strip()]
        # After the last token comes the model's own answer.
        ends = [place for place, token in enumerate(context[:-1], 1) if self._ends_line(token)]
        found = {}
        # From the back, since earlier turns may have shown the same lines.
        for start, end in list(zip([0, *ends], ends, strict=False))[::-1][: 2 * MOST_LINES]:
            text = self._tokenizer.decode(context[start:end], skip_special_tokens=True).strip()
            if text in waiting:
                found[end] = text
                del waiting[len(waiting) - 1 - waiting[::-1].index(text) :]
            if not waiting:
                break
        return dict(reversed(found.items()))

    def _is_line_end(self, token: int) -> bool:
        return token == self._stop or "\n" in self._tokenizer.decode([token])

    def _spell(self, names: Sequence[str]) -> dict[str, Tokens]:
        """The tokens in which the names differ. One that begins another is closed."""
        encoded = [self._encode(name) for name in names]
        closed = [
            (*own, self._stop)
            if any(other[: len(own)] == own != other for other in encoded)
            else own
            for own in encoded
        ]
        shared = len(common_prefix(closed))
        return {name: own[shared:] for name, own in zip(names, closed, strict=True)}

    def _encode(self, text: str) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))
