"""The reward check's report."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel

from drillyard.core.errors import RefusalError
from drillyard.core.intervals import Interval
from drillyard.core.recipe.check import FindingName
from drillyard.storage.records.base import Record

Severity = Literal["error", "warning"]


class Finding(BaseModel):
    """Something that the reward check found wrong with a task."""

    check: FindingName
    severity: Severity
    message: str
    role: str | None = None
    #: The start of the offending answer.
    answer: str | None = None
    #: The mean returns of the offender and of the expert, on the same scenarios.
    score: float | None = None
    expert: float | None = None
    #: The recipe's reason, where a waiver has turned an error into a warning.
    waived: str | None = None

    @property
    def beats_expert(self) -> bool:
        return not self.waived and self.excess > 0

    @property
    def excess(self) -> float:
        """By how much the offender earns more than the expert."""
        if self.score is None or self.expert is None:
            return 0.0
        return max(0.0, self.score - self.expert)

    def under(self, waivers: Mapping[str, str]) -> "Finding":
        """This finding, as a mere warning if the recipe waives it."""
        reason = waivers.get(f"{self.check}/{self.role}") or waivers.get(self.check)
        if reason is None:
            return self
        message = f"{self.message} Waived: {reason}"
        return self.model_copy(update={"severity": "warning", "waived": reason, "message": message})


class CheckReport(Record):
    findings: list[Finding]
    #: By policy; by `role/policy` where the environment has several roles.
    scores: dict[str, Interval] = {}
    #: The same policies, on a scale where random legal play is 0 and the expert 1.
    skill: dict[str, float] = {}
    #: The best blind policy in each role on training scenarios; evaluation calls it `blind`.
    blind: dict[str, str] = {}
    #: The recipe's reason for each waived finding, whether or not that finding arose.
    waivers: dict[str, str] = {}
    #: The first scenario's first prompt as the model gets it, where its tokenizer is at hand.
    prompt: str | None = None
    #: The worst and the best return, as the gate counts it, of answers that a model could write.
    extreme_returns: tuple[float, ...] = ()
    #: Whether, in every role, something showed what good play earns.
    tested: bool = True

    @property
    def by_gravity(self) -> list[Finding]:
        """The findings: first the exploits that earn most above the expert, and then the errors."""
        return sorted(
            self.findings,
            key=lambda finding: (
                -finding.excess if finding.beats_expert else 0.0,
                finding.severity != "error",
            ),
        )

    @property
    def refused(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def passed(self) -> bool:
        return self.tested and not self.refused

    @property
    def verdict(self) -> str:
        if self.refused:
            return "The reward check failed."
        if self.tested:
            return "The reward check passed."
        return (
            "The reward check is inconclusive: it found no fault, but nothing showed what a good "
            "answer earns. A run goes on, and the gate checks the trained model's answers."
        )

    def require_passed(self) -> None:
        """Stops a run that the check refuses. An inconclusive check does not."""
        if not self.refused:
            return
        errors = [
            f"- {finding.check}: {finding.message}"
            for finding in self.by_gravity
            if finding.severity == "error" or finding.beats_expert
        ]
        heading = "The reward check failed, so nothing was trained."
        hint = "To accept a finding, give its name and your reason under check.waive."
        raise RefusalError("\n".join([heading, *errors, hint]))


REPORT = "findings.json"
