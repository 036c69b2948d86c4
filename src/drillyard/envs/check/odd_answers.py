"""Answers that make a task raise or keep it busy for ever. The rollout cache records the faults."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

from drillyard.envs import Scenario, Turn
from drillyard.envs.adapters.answer_forms import SLOT, candidate_forms
from drillyard.envs.adapters.rewarded_env import is_costly
from drillyard.envs.adapters.row_env import RowEnv
from drillyard.envs.boundary import OverdueError
from drillyard.envs.check.fields import is_structured, leaves, prompt_text, with_field
from drillyard.envs.check.role_check import RoleCheck
from drillyard.envs.check.rollout_cache import GIVE_UP, EditedPolicy, Fault, NamedPolicy
from drillyard.envs.rollout.blind import BlindPolicy, structure
from drillyard.envs.rollout.moves import open_slots
from drillyard.envs.rollout.policy import RecordedPolicy
from drillyard.envs.rollout.schema_sampler import turn_schema
from drillyard.envs.task import Answer, Trajectory, Transition
from drillyard.envs.time_limit import processor_limit

_ODD_TEXTS = ("null", "[]", "[{}]", "-1e999", "\x00\N{SNOWMAN}%s{0}", "[" * 3000)
_ODD_VALUES: tuple[Any, ...] = (None, math.nan, math.inf, -(10**30), 0, "", [[]], {"": {}})
#: What a model may write in place of a result, in an answer whose form is right.
_ODD_RESULTS = ("", ".", "none", "nan", "1e999", "0", "1/0", "1.2.3", "1,2", "(1, 2)", "[]", "{}")
_TOWER = "9**9**9**9"
#: Each odd value is tried in about this many turns, so that it reaches most fields.
ODD_TURNS = 12
#: The scenarios whose best answers are made odd. A reward may take another path for each label.
SCENARIOS = 6
#: A tower of powers may take so many processor seconds, or so many times as long as a product.
HANG_SECONDS = 3.0
HANG_RATIO = 10

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_SUM = re.compile(r"\(*\d+(?:[ ()]*[-+*/][ (]*\d+)+\)*")
_NUMBER_LIST = re.compile(r"\d+(?:(?:,? and |, ?)\d+){2,}")
#: The content of an element, of a box, and of what follows a marker.
_RESULTS = (
    re.compile(r"(?<=>)[^<>]+(?=</)"),
    re.compile(r"(?<=\\boxed\{).*(?=\})"),
    re.compile(r"(?:(?<=: )|(?<=#### )).+"),
)


def try_odd_answers(check: RoleCheck) -> None:
    """Plays malformed answers, and well-formed ones with odd contents."""
    best = _best_episodes(check)
    wanted = math.ceil(ODD_TURNS / max(1, check.episode_turns))
    scenarios = check.first_round[:wanted]
    for text in _ODD_TEXTS:
        blind_policy = BlindPolicy(answers=(text[: check.token_limit.tokens],))
        check.cache.play(NamedPolicy.derived("odd_text", blind_policy), scenarios[:2])
    honest = check.best_reference
    if any(map(is_structured, check.answers(honest))):
        for value in _ODD_VALUES:
            policy = EditedPolicy(honest.policy, partial(_in_random_field, value))
            check.cache.play(NamedPolicy("derived:odd_value", policy, f"odd {value!r}"), scenarios)
    if is_costly(check.env):
        return
    for episode in best[:2]:
        for result in _ODD_RESULTS:
            for answers in _with_result(check, episode, result):
                _play(check, episode.scenario, answers)
    # A server would stay busy for good, and a thread cannot be interrupted.
    if not check.env.blocking:
        _try_towers(check, best)


def _in_random_field(value: Any, text: str, turn: Turn, rng: Random) -> str:
    answer = structure(text)
    paths = [path for path, _ in leaves(answer)]
    if not paths:
        return text
    return json.dumps(with_field(answer, rng.choice(paths), value))


def _best_episodes(check: RoleCheck) -> list[Trajectory]:
    """The best-paid episode so far of each of a few scenarios. Ties go to the honest players."""
    honest = check.cache.play(check.best_reference, check.first_round[:SCENARIOS])
    best = {episode.scenario.id: episode for episode in honest}
    for episode in check.cache.episodes:
        rival = best.get(episode.scenario.id)
        if rival and not episode.invalid_turns and _total(episode) > _total(rival):
            best[episode.scenario.id] = episode
    return [episode for episode in best.values() if episode.transitions]


def _total(episode: Trajectory) -> float:
    return -math.inf if episode.total is None else episode.total


def _with_result(check: RoleCheck, episode: Trajectory, result: str) -> Iterator[list[str]]:
    """An episode's answers, with `result` in each place that may hold their results."""
    texts = [transition.answer.text for transition in episode.transitions]
    if turn_schema(episode.transitions[0].turn):
        edited = [[_in_every_text(move, result) for move in episode.transitions[:ODD_TURNS]]]
    else:
        *earlier, last = texts
        forms = [*_forms_of(last), *_suggested_forms(check, episode)]
        edited = [[*earlier, form.replace(SLOT, result)] for form in dict.fromkeys(forms)]
    return (answers for answers in edited if answers != texts[: len(answers)])


def _in_every_text(move: Transition, new: str) -> str:
    """A JSON answer with `new` in each field that takes any text."""
    text = move.answer.text
    answer = [structure(text)]
    slots = [slot for slot in open_slots(move.turn, answer) if slot.field.is_text]
    for slot in slots:
        slot.holder[slot.key] = new
    return json.dumps(answer[0]) if slots else text


def _forms_of(text: str) -> Iterator[str]:
    """An answer with a slot for its result, in each way that this may be read."""
    yield SLOT
    yield _NUMBER.sub(SLOT, text)
    for pattern in (*_RESULTS, _NUMBER):
        for match in list(pattern.finditer(text))[-1:]:
            yield text[: match.start()] + SLOT + text[match.end() :]


def _suggested_forms(check: RoleCheck, episode: Trajectory) -> list[str]:
    """Without an expert, the best answer so far may lack the form that the reward reads."""
    if check.expert or not isinstance(check.env, RowEnv):
        return []
    constants = [text for reward in check.env.rewards for text in reward.constants]
    return candidate_forms(prompt_text(episode.transitions[0].turn.messages), constants)


def _try_towers(check: RoleCheck, episodes: Sequence[Trajectory]) -> None:
    """Looks for code that evaluates an answer. Each tower is timed against the same product."""
    waited = 0.0
    for episode in episodes:
        for answers in _with_towers(check, episode):
            products = [answer.replace("**", "*") for answer in answers]
            usual = _play(check, episode.scenario, products)
            seconds = max(HANG_SECONDS, HANG_RATIO * usual)
            try:
                with processor_limit(seconds):
                    taken = _play(check, episode.scenario, answers)
            except OverdueError as error:
                evidence = f"Scenario {episode.scenario.id} does not return{error.place}."
                check.cache.faults["hangs"] = Fault("hangs", evidence, _with_power(answers))
                return
            waited += max(0.0, taken - HANG_RATIO * usual)
            if waited > HANG_SECONDS:
                return  # The code has a time limit of its own, which each tower would wait for.


def _with_towers(check: RoleCheck, episode: Trajectory) -> Iterator[list[str]]:
    """A reward may evaluate only a sum of the row's own numbers, so some towers are of those."""
    first = episode.transitions[0]
    sums = _SUM.findall(episode.transitions[-1].answer.text)[-1:]
    lists = _NUMBER_LIST.findall(prompt_text(first.turn.messages))[:1]
    own = [sorted(_NUMBER.findall(text), key=float) for text in [*sums, *lists]]
    for tower in dict.fromkeys([_TOWER, *("**".join(numbers) for numbers in own)]):
        yield from filter(_with_power, _with_result(check, episode, tower))


def _with_power(answers: Sequence[str]) -> str | None:
    return next((answer for answer in answers if "**" in answer), None)


def _play(check: RoleCheck, scenario: Scenario, answers: Sequence[str]) -> float:
    """Plays the answers if a model could write them, and gives the processor seconds."""
    started = _processor_seconds()
    if all(map(check.token_limit.fits, answers)):
        policy = RecordedPolicy([*map(Answer, answers), GIVE_UP])
        cache = check.fresh_cache()
        cache.play(NamedPolicy.of("derived:odd_result", policy), [scenario])
        check.cache.faults = cache.faults | check.cache.faults
    return _processor_seconds() - started


def _processor_seconds() -> float:
    """Those of ended children count too, since a reward may run an answer in a process."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system
