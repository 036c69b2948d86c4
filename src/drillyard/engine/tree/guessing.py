"""Guessing an answer's next tokens from earlier answers and from its own prompt.

A guess only decides which nodes a pass runs. Every token is still drawn from the model's logits
with the answer's own random number, so a wrong guess costs time and nothing else.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from drillyard.engine.sequence_state import SequenceState

MOST_GUESSED = 16
#: Of earlier answers, in tokens.
MOST_REMEMBERED = 16_384
#: How often a guess is right at first, by how many tokens before it match.
_FIRST_RATES = {1: 0.2, 2: 0.4, 4: 0.6, 8: 0.8, 16: 0.9}
_LONGEST_MATCH = max(_FIRST_RATES)
_FIRST_TRIES = 4
#: Follows each remembered answer. No vocabulary reaches it.
_END = chr(0x10FFFF)


@dataclass(frozen=True)
class Continuation:
    """What followed an answer's last tokens where they stood before."""

    tokens: list[int]
    #: How many of those last tokens match.
    matched: int

    def with_matches(self) -> Iterator[tuple[int, int]]:
        """Each token, and which of the lengths in `_FIRST_RATES` has matched before it."""
        for length, token in enumerate(self.tokens, self.matched):
            yield token, max(known for known in _FIRST_RATES if known <= length)


class Guesser:
    """Tokens are kept as the characters of strings, whose search is fast."""

    def __init__(self) -> None:
        self._prompts: dict[SequenceState, str] = {}
        #: Finished answers, each behind the end of its prompt and a mark of the whole prompt.
        self._answers = ""
        self._hits = {length: rate * _FIRST_TRIES for length, rate in _FIRST_RATES.items()}
        self._tries = dict.fromkeys(_FIRST_RATES, _FIRST_TRIES)

    def continuation(self, sequence: SequenceState) -> Continuation:
        """By an earlier answer to the same prompt that began alike, or else the longest match."""
        if sequence not in self._prompts:
            self._prompts[sequence] = _text(sequence.request.context)
        own = self._prompts[sequence] + _text(sequence.tokens)
        following = _after(self._answers, self._entry(sequence))
        if following:
            return Continuation(list(map(ord, following)), _LONGEST_MATCH)
        best, matched = "", 0
        for length in _FIRST_RATES:
            following = _after(self._answers, own[-length:]) or _after(own, own[-length:])
            if not following or length > len(own):
                break
            best, matched = following, length
        return Continuation(list(map(ord, best)), matched)

    def likely(self, continuation: Continuation, least_chance: float) -> list[int]:
        """As many of its tokens as are all right with that chance."""
        tokens = []
        chance = 1.0
        for token, length in continuation.with_matches():
            chance *= self._hits[length] / self._tries[length]
            if chance < least_chance:
                break
            tokens.append(token)
        return tokens

    def learn(self, continuation: Continuation, written: Sequence[int]) -> None:
        """Counts how far it was right, whether or not a pass ran it."""
        for (token, length), drawn in zip(continuation.with_matches(), written, strict=False):
            self._tries[length] += 1
            if token != drawn:
                break
            self._hits[length] += 1

    def remember(self, sequences: Sequence[SequenceState]) -> None:
        """Takes the answers of a batch that has ended or is paused."""
        entries = [self._entry(sequence) + _END for sequence in sequences if not sequence.paused]
        self._answers = "".join([self._answers, *dict.fromkeys(entries)])[-MOST_REMEMBERED:]
        self._prompts = {}

    def _entry(self, sequence: SequenceState) -> str:
        context = sequence.request.context
        mark = _END + _text(hash(context).to_bytes(8, signed=True)) + _END
        return mark + _text(context[-_LONGEST_MATCH:]) + _text(sequence.tokens)


def _text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


def _after(text: str, ending: str) -> str:
    """What follows the latest `ending` in the text that anything follows."""
    start = text.rfind(ending, 0, len(text) - 1)
    if start < 0:
        return ""
    end = start + len(ending)
    return text[end : end + MOST_GUESSED].partition(_END)[0]
