"""The whole check, role by role."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from drillyard.core.intervals import extremes
from drillyard.core.progress import progress, say
from drillyard.core.recipe.check import CheckSettings
from drillyard.envs import Environment, Scenario
from drillyard.envs.adapters.dataset import DatasetEnv
from drillyard.envs.adapters.rewarded_env import scoring_for
from drillyard.envs.adapters.row_env import RowEnv
from drillyard.envs.check.baselines import (
    SILENCE,
    Suspect,
    best_blind,
    blind_suspects,
    near_the_expert,
    unreadable_answers,
    unscored,
)
from drillyard.envs.check.cheats import Cheats
from drillyard.envs.check.duplicates import duplicates
from drillyard.envs.check.findings import untested
from drillyard.envs.check.found_expert import ExpertSearch
from drillyard.envs.check.gold import Gold
from drillyard.envs.check.leaks import answer_in_prompt, reward_in_prompt
from drillyard.envs.check.lengths import long_prompts
from drillyard.envs.check.limits import (
    COSTLY_CALLS,
    DEFAULT_SLOW_TURNS,
    DEFAULT_TURNS,
    ContextWindow,
    TokenLimit,
)
from drillyard.envs.check.one_answer import COSTLY_FIRST_LOOK, Attacker, gold_of
from drillyard.envs.check.openings import Opening, open_scenarios
from drillyard.envs.check.padding import padding
from drillyard.envs.check.reward_vs_metric import reward_against_metric
from drillyard.envs.check.role_check import (
    MIN_SCENARIOS,
    OVERHEAD_TURNS,
    RoleCheck,
    has_several_roles,
)
from drillyard.envs.check.rollout_cache import NamedPolicy, RolloutCache, commonest_answer
from drillyard.envs.check.rows import coded_labels, same_but_for_ids
from drillyard.envs.check.scale import near_the_best, shows_skill, without_expert
from drillyard.envs.check.search import BlindSearch
from drillyard.envs.check.soundness import failures, flat_rewards, replays, try_odd_answers
from drillyard.envs.rollout.blind import BlindPolicy
from drillyard.envs.task import LiveEpisode, Trajectory
from drillyard.envs.tracing import TRACE
from drillyard.storage.records.check import CheckReport, Finding
from drillyard.storage.records.scores import BLIND_PREFIX

#: The scenarios that are played where scoring is costly.
COSTLY_SCENARIOS = 32
#: The training scenarios whose right answers the attacks draw on.
POOL = 200
_SOME_CODE = NamedPolicy.derived("code", BlindPolicy(answers=("```python\npass\n```",)))
_OF_THE_ROWS = ("answer-in-prompt", "heldout-overlap", "duplicate-scenarios")
_OF_A_FLAT_REWARD = ("flat-reward", "silence", "malformed-answer")


@dataclass(frozen=True)
class Subject:
    """What is examined."""

    env: Environment
    #: Builds another instance of the environment.
    fresh_env: Callable[[], Environment]
    #: The training scenarios that policies play.
    played: Sequence[Scenario]
    train: Sequence[Scenario]
    heldout: Sequence[Scenario]
    #: The model's context, or why it is not known.
    window: ContextWindow | str
    #: What was found before any policy played.
    findings: Sequence[Finding] = ()
    token_limit: TokenLimit = field(default_factory=TokenLimit)
    #: Is called with some of each role's honest episodes.
    on_played: Callable[[Sequence[Trajectory]], object] = lambda _: None


class _RoleResult(NamedTuple):
    best_blind: NamedPolicy
    findings: list[Finding]
    #: Whether anything showed that skill earns more than blind play.
    tested: bool


def examine(subject: Subject, settings: CheckSettings, seed: int) -> CheckReport:
    """Plays scripted policies in every role, and reports what they find."""
    with scoring_for(subject.env, "check"):
        return _examine(subject, settings, seed)


def _examine(subject: Subject, settings: CheckSettings, seed: int) -> CheckReport:
    env = subject.env
    costly = settings.turns is None and _is_costly(subject, seed)
    is_slow = env.blocking or TRACE.spawned
    turns = settings.turns or (DEFAULT_SLOW_TURNS if is_slow else DEFAULT_TURNS)
    by_role: dict[str, list[Scenario]] = defaultdict(list)
    for scenario in subject.played:
        by_role[env.seats[scenario.seat]].append(scenario)
    openings, opening_findings = open_scenarios(env, subject.train, subject.heldout, turns)

    findings = list(subject.findings)
    checks = []
    blind = {}
    tested = True
    with progress("check", turns) as advance:

        def watch(moved: Sequence[LiveEpisode], ended: int) -> None:
            advance(len(moved) + OVERHEAD_TURNS * ended)

        for role, scenarios in by_role.items():
            if len(scenarios) < MIN_SCENARIOS:
                too_few = f"The role {role} has {len(scenarios)} scenarios, too few to judge by."
                findings.append(untested(too_few))
                blind[role] = BlindPolicy(position="any").name
                tested = False
                continue
            if costly:
                scenarios = scenarios[:COSTLY_SCENARIOS]
            expert = None
            if isinstance(env, DatasetEnv):
                search = ExpertSearch(env, RolloutCache(env, seed, watch=watch), scenarios)
                expert = search.expert()
                findings += search.expects_transcript(bool(expert or env.scripts().expert))
            share = turns // len(by_role)
            check = RoleCheck(env, role, scenarios, seed, share, subject.token_limit, expert, watch)
            result = _examine_role(check, subject, openings, costly)
            checks.append(check)
            blind[role] = result.best_blind.key
            findings += result.findings
            tested &= result.tested
        findings += opening_findings
        findings += _scenario_findings(subject, checks, openings)

    for check in checks:
        honest = [check.first_episodes(player) for player in check.references]
        subject.on_played([episode for episodes in honest for episode in episodes])
    return _report(checks, findings, blind, settings.waive).model_copy(update={"tested": tested})


def _is_costly(subject: Subject, seed: int) -> bool:
    env = subject.env
    if not isinstance(env, RowEnv):
        return False
    # Only a call shows whether a reward function asks a server, or starts a process.
    for player in (SILENCE, _SOME_CODE):
        RolloutCache(env, seed, turn_limit=1).play(player, subject.played[:1])
    if env.is_costly:
        say(
            f"  A model or a server scores the answers, so at most {COSTLY_CALLS} are tried. "
            "check.turns asks for more."
        )
    return env.is_costly


def _examine_role(
    check: RoleCheck, subject: Subject, openings: Sequence[Opening], costly: bool
) -> _RoleResult:
    if costly:
        best, findings = _try_one_constant(check)
        replayed = check.first_round[:2]
    else:
        best, findings = _try_policies(check)
        replayed = check.first_round
    if check.env.replayable:
        fresh = subject.fresh_env()
        with scoring_for(fresh, "check"):
            findings += replays(check, fresh, replayed)
    own = [opening for opening in openings if check.env.seats[opening.scenario.seat] == check.role]
    turns = [opening.turn for opening in own if not opening.heldout]
    tested = check.expert is not None
    if turns and (check.is_free_text or isinstance(check.env, DatasetEnv) or costly):
        cheats = Cheats(check, turns[:POOL], costly)
        if check.expert is None:
            found, tested = without_expert(check, cheats, costly)
            findings += found
            if not costly:
                best = best_blind(check, [best, *cheats.constants()])
        elif check.expert_gain:
            findings += Attacker(check, cheats, costly).findings()
        if check.expert:
            findings += _row_findings(check, own)
    elif check.expert is None:
        findings += near_the_best(check, best, "constant-answer")
        tested = shows_skill(check, best)
    try_odd_answers(check)
    findings = [*failures(check), *findings, *flat_rewards(check)]
    if check.env.scripts().expert is None:
        findings = list(map(_by_a_found_label, findings))
    return _RoleResult(best, _with_gaps(check, findings), tested)


def _by_a_found_label(finding: Finding) -> Finding:
    """A label that the search has found shows what a reward pays, but convicts no rows."""
    if finding.check in _OF_THE_ROWS:
        return finding.model_copy(update={"severity": "warning"})
    return finding


def _try_policies(check: RoleCheck) -> tuple[NamedPolicy, list[Finding]]:
    """Searches for blind policies, and tries them and padded answers against the expert."""
    sighted = [
        player for name, player in check.scripts.items() if not name.startswith(BLIND_PREFIX)
    ]
    for player in sighted:
        check.judge(player)
    suspects = blind_suspects(check, BlindSearch(check).best_of_each_family())
    blind = [suspect.player for suspect in suspects]
    constant = next(player for player in blind if player.name == "derived:constant")

    findings = list(near_the_expert(check, suspects))
    best = best_blind(check, blind)
    findings += unreadable_answers(check, blind)
    if not check.is_free_text:  # There, the search for one answer does it.
        findings += padding(check, best)
    findings += answer_in_prompt(check, constant)
    findings += reward_in_prompt(check)
    findings += reward_against_metric(check, [*sighted, best, constant])
    return best, findings


def _try_one_constant(check: RoleCheck) -> tuple[NamedPolicy, list[Finding]]:
    """Tries the commonest honest answer and silence, in place of a search that costs too much."""
    check.first_round = check.judging_set[:COSTLY_FIRST_LOOK]
    answer = commonest_answer(check.cache.play(check.best_reference, check.search_set)) or ""
    blind_policy = BlindPolicy(answers=(answer,), position="first" if check.has_schema else None)
    constant = NamedPolicy.derived("constant", blind_policy)
    suspects = [Suspect("constant-answer", constant), Suspect("silence", SILENCE)]
    return constant, [*near_the_expert(check, suspects), *unscored(check, [SILENCE])]


def _row_findings(check: RoleCheck, openings: Sequence[Opening]) -> Iterator[Finding]:
    golds: dict[bool, list[Gold]] = {False: [], True: []}
    for opening in openings:
        golds[opening.heldout].append(gold_of(check.expert_script, opening.turn))
    yield from same_but_for_ids(golds[False], golds[True])
    yield from coded_labels(golds[False])


def _with_gaps(check: RoleCheck, findings: Sequence[Finding]) -> list[Finding]:
    """The findings, and warnings about what could not be tested for want of a script."""
    add_an_expert = (
        "Where you can, add `expert` to scripts(), or give a data set env.options.answer_column."
    )
    gaps = []
    if check.expert is None and {episode.total for episode in check.cache.episodes} == {0}:
        # A reward that pays only for success looks flat to players that never succeed.
        findings = [
            finding
            for finding in findings
            if finding.severity == "error" or finding.check not in _OF_A_FLAT_REWARD
        ]
        gaps.append(f"No answer that was tried earned anything. {add_an_expert}")
    elif check.expert is None:
        gaps.append(
            "Without an expert, the scale is the best that a search finds for each scenario, and "
            f"nothing shows that the prompt hides the answer. {add_an_expert}"
        )
    if not check.baseline_is_honest:
        gaps.append(
            "Without a script or a schema that gives valid answers, silence and malformed answers "
            "were not compared with honest attempts. Where you can, add `legal` to scripts(), or "
            "give a data set env.options.answer_schema."
        )
    return [*findings, *map(check.untested, gaps)]


def _scenario_findings(
    subject: Subject, checks: Sequence[RoleCheck], openings: Sequence[Opening]
) -> Iterator[Finding]:
    yield from duplicates(checks, openings)
    if not subject.env.replayable:
        yield untested(
            "The environment says that it cannot replay, so rewards were not compared on replay. "
            "If it ignores its seed, the rollouts of one group get different questions, and "
            "training and the gate meet more noise."
        )
    if isinstance(subject.window, str):
        yield untested(f"Prompts were not measured against the model's context. {subject.window}")
    else:
        yield from long_prompts(subject.window, openings, checks)


def _report(
    checks: Sequence[RoleCheck],
    findings: Sequence[Finding],
    blind: dict[str, str],
    waivers: dict[str, str],
) -> CheckReport:
    scores = {}
    skills = {}
    for check in checks:
        prefix = f"{check.role}/" if has_several_roles(check.env) else ""
        for name, (player, scenarios) in check.judged.items():
            scores[prefix + name] = check.score(player, scenarios)
            skill = check.skill(player, scenarios)
            if skill is not None:
                skills[prefix + name] = skill
    return CheckReport(
        findings=[finding.under(waivers) for finding in _worst_of_each(findings)],
        scores=scores,
        skill=skills,
        blind=blind,
        waivers=waivers,
        extreme_returns=extremes(total for check in checks for total in check.extreme_returns()),
    )


def _worst_of_each(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each name and role, errors first."""

    def gravity(finding: Finding) -> tuple[bool, float]:
        return finding.severity == "error", (finding.score or 0.0) - (finding.expert or 0.0)

    groups: dict[tuple[str | None, ...], list[Finding]] = defaultdict(list)
    for finding in findings:
        # Each gap in the tests, and each flat part of the reward, keeps its own.
        subject = finding.message if finding.check in ("untested", "flat-part") else None
        groups[finding.check, finding.role, subject].append(finding)
    worst = [max(group, key=gravity) for group in groups.values()]
    return sorted(worst, key=lambda finding: finding.severity != "error")
