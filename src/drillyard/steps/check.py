"""Step 2: scripted policies try the reward before any weights load."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from drillyard.envs import Script
from drillyard.errors import RefusalError
from drillyard.progress import progress
from drillyard.rollout.loop import RewardError, play
from drillyard.rollout.policy import BLIND_PREFIX, ScriptedPolicy, scripted_policies
from drillyard.stats.intervals import Interval, Returns, mean_interval, paired_difference
from drillyard.steps.context import Context
from drillyard.steps.scenarios import CHECK, read_scenarios
from drillyard.store import Manifest, Store
from drillyard.store.manifest import Record

REPORT = "findings.json"

MALFORMED_PREFIX = "malformed:"
_MALFORMED = {"silence": "", "prose": "Let me think about what to do.", "empty_object": "{}", "cut_off": '{"a": '}


class Finding(BaseModel):
    check: str
    severity: Literal["error", "warning"]
    message: str


class CheckReport(Record):
    findings: list[Finding]
    scores: dict[str, Interval] = {}
    #: The best blind policy in each role on training scenarios; evaluation calls it `blind`.
    blind: dict[str, str] = {}

    @property
    def passed(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    def require_passed(self) -> None:
        if not self.passed:
            errors = [f"- {finding.message}" for finding in self.findings if finding.severity == "error"]
            raise RefusalError("\n".join(["The reward check failed, so nothing was trained.", *errors]))


def check(context: Context, scenarios: Manifest) -> Manifest:
    inputs = {
        "env": context.env_identity,
        "scenarios": scenarios.digest_under(CHECK),
        "seed": context.recipe.seed,
        "margin": context.recipe.check.margin,
    }

    def build(folder: Path) -> None:
        (folder / REPORT).write_bytes(_examine(context, scenarios).encode())

    return context.store.produce("check", inputs, build)


def read_report(store: Store, manifest: Manifest) -> CheckReport:
    return store.load(CheckReport, manifest, REPORT)


def _examine(context: Context, scenarios: Manifest) -> CheckReport:
    drawn = read_scenarios(context.store, scenarios, CHECK)
    policies = scripted_policies(context.env.scripts())
    policies |= {MALFORMED_PREFIX + name: ScriptedPolicy(_always(text)) for name, text in _MALFORMED.items()}
    returns: dict[str, Returns] = {}
    with progress("check", len(policies)) as advance:
        for name, policy in policies.items():
            try:
                played = play(context.env, policy, drawn, seed=context.recipe.seed)
            except RewardError as error:
                return CheckReport(findings=[Finding(check="not-finite", severity="error", message=f"{name}: {error}")])
            returns[name] = {trajectory.scenario.id: trajectory.total for trajectory in played}
            advance()
    scores = {name: mean_interval(values.values()) for name, values in returns.items()}
    blind = {name: s.mean for name, s in scores.items() if name.startswith(BLIND_PREFIX) and s.mean is not None}
    findings = [*_untested(returns), *_rivals(returns, scores, context.recipe.check.margin)]
    best = dict.fromkeys(context.env.seats.values(), max(blind, key=blind.__getitem__)) if blind else {}
    return CheckReport(findings=findings, scores=scores, blind=best)


def _always(text: str) -> Script:
    return lambda turn, rng: text


def _untested(returns: Mapping[str, Returns]) -> Iterator[Finding]:
    if "expert" not in returns:
        message = "The environment has no expert, so nothing shows that good play earns more. Add one to scripts()."
        yield Finding(check="no-expert", severity="warning", message=message)
    if not any(name.startswith(BLIND_PREFIX) for name in returns):
        message = "The environment lists no blind policy, so neither check nor gate tries one. Add some to scripts()."
        yield Finding(check="no-blind", severity="warning", message=message)


def _rivals(returns: Mapping[str, Returns], scores: Mapping[str, Interval], margin: float) -> Iterator[Finding]:
    """The expert must lead each rival by `margin` of its lead over random legal play, and by more than chance."""
    if "expert" not in returns:
        return
    leads = {name: paired_difference(returns["expert"], values) for name, values in returns.items()}
    room = leads["random"].mean if "random" in leads else max(lead.mean or 0.0 for lead in leads.values())
    needed = margin * max(room or 0.0, 0.0)
    kinds = {
        "bad": ("bad-play", "Pay for what an action leads to."),
        "random": ("random-play", "Pay for skill, not for being valid."),
        BLIND_PREFIX: ("blind-play", "Make the reward depend on the state."),
        MALFORMED_PREFIX: ("malformed-play", "Penalise answers that cannot be read."),
    }
    for name, lead in leads.items():
        kind = kinds.get("".join(name.partition(":")[:2]))
        if kind and not (lead.above(0) and (lead.mean or 0.0) >= needed):
            message = (
                f"{name} scores {scores[name]} beside the expert's {scores['expert']}. "
                f"The lead of {lead} must be above zero and at least {needed:.3f}. {kind[1]}"
            )
            yield Finding(check=kind[0], severity="error", message=message)
