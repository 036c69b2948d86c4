"""A dataset's expert: a column's answers, in the form that the rewards pay most for."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from drillyard.core.progress import say
from drillyard.envs.adapters.answer_forms import SLOT, candidate_forms, is_bare
from drillyard.envs.adapters.columns import cell_text
from drillyard.envs.adapters.prompts import answer_text
from drillyard.envs.adapters.rewarded_env import scoring_for
from drillyard.envs.adapters.row_env import RowEnv
from drillyard.envs.adapters.row_files import TEXTS
from drillyard.envs.protocol import Turn

Row = Mapping[str, Any]
#: The total reward of each answer to its row.
Totals = Callable[[Sequence[tuple[Row, str]]], list[float]]

SAMPLED_ROWS = 3
#: How many forms are tried where scoring is costly.
COSTLY_FORMS = 3


class DatasetExpert:
    """Answers from a column. It finds their form by trying a few on the rewards."""

    def __init__(self, env: RowEnv, totals: Totals) -> None:
        self._env = env
        self._score = totals
        self._spellings: dict[str, str] = {}

    def answer(self, turn: Turn, _: object = None) -> str:
        """The answer in `answer_column`."""
        return self._form.replace(SLOT, self._spelt(turn.view).removeprefix(turn.prefill))

    @cached_property
    def has_bare_labels(self) -> bool:
        return self._form == SLOT and all(is_bare(self._spelt(row)) for row in self._sample)

    @property
    def _has_own_rewards(self) -> bool:
        return not all(reward.built_in for reward in self._env.rewards)

    @cached_property
    def _sample(self) -> Sequence[Row]:
        return self._env.first_rows(SAMPLED_ROWS)

    @cached_property
    def _form(self) -> str:
        if not self._has_own_rewards:
            return SLOT
        form = self._best_form([self._spelt(row) for row in self._sample])
        if form != SLOT:
            shown = form.replace(SLOT, "LABEL")
            say(f"  answer_column holds bare labels. The expert writes each as {shown!r}.")
        return form

    def _best_form(self, values: Sequence[str]) -> str:
        """The form that earns most for these labels of the sampled rows."""
        turn = self._env.first_turn(self._sample[0])
        best_form = SLOT
        best_paid = self._paid(SLOT, values)
        if turn.schema or turn.prefill or turn.tools or not all(map(is_bare, values)):
            return best_form
        prompt = "\n".join(str(message.get("content")) for message in turn.messages)
        constants = [text for reward in self._env.rewards for text in reward.constants]
        forms = candidate_forms(prompt, constants)
        if self._env.is_costly:
            forms = forms[:COSTLY_FORMS]
        for form in forms[1:]:
            paid = self._paid(form, values)
            always_more = all(new > old + 1e-9 for new, old in zip(paid, best_paid, strict=True))
            if always_more or sum(paid) > sum(best_paid) + 0.5:
                best_form = form
                best_paid = paid
        return best_form

    def _spelt(self, row: Row) -> str:
        """The answer as it was typed, unless Python's spelling earns more, as True may for true."""
        column = self._env.options.answer_column
        if column not in row.get(TEXTS, ()):
            return answer_text(row[column])
        typed = str(cell_text(row, column))
        if typed not in self._spellings:
            as_typed, as_python = self._totals([(row, typed), (row, str(row[column]))])
            self._spellings[typed] = str(row[column]) if as_python > as_typed else typed
        return self._spellings[typed]

    def _paid(self, form: str, values: Sequence[str]) -> list[float]:
        """What each sampled row's label earns in that form."""
        texts = [form.replace(SLOT, value) for value in values]
        return self._totals(list(zip(self._sample, texts, strict=True)))

    def _totals(self, answers: Sequence[tuple[Row, str]]) -> list[float]:
        with scoring_for(self._env, "judging"):
            return self._score(answers)
