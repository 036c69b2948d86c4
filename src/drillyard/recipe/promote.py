"""Settings of the promotion gate."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from drillyard.errors import InputError
from drillyard.recipe.section import Real, Section, Whole

Allowance = Annotated[Real, Field(ge=0)]
Confidence = Annotated[Real, Field(ge=0.5, lt=1)]


class Guardrail(Section):
    #: `return`, `invalid_rate`, `ran_out_rate`, `unscored_rate`, one of the environment's metrics, or a reward part.
    metric: str = Field("return", min_length=1)
    set: Literal["heldout", "episodes"] = "heldout"
    each: Literal["difficulty", "role"] | None = None
    at_least: Real | None = None
    at_most: Real | None = None
    #: Beside the champion, or the base model while there is none.
    max_drop: Allowance | None = None
    max_rise: Allowance | None = None
    #: If set, the whole interval must keep the limits, and not just the mean.
    confidence: Confidence | None = None

    @model_validator(mode="after")
    def _can_fail_and_hold(self) -> Self:
        if (self.at_least, self.at_most, self.max_drop, self.max_rise) == (None,) * 4:
            raise ValueError("it sets no limit. Add at_least, at_most, max_drop or max_rise.")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("no value lies within its limits. Swap at_least and at_most.")
        return self


class RegressionSettings(Section):
    scenarios: Whole = Field(100, ge=0, le=100_000)
    max_drop: Allowance = 0.0
    #: Another label freezes a new set.
    label: str = "default"


class PromoteSettings(Section):
    automatic: bool = True
    confidence: Confidence = 0.99
    #: In units of the return; None takes a small share of the returns' spread.
    min_gain: Allowance | None = None
    min_scenarios: Whole = Field(100, ge=2)
    #: None draws as many as scenarios.heldout.
    confirm_scenarios: Annotated[Whole, Field(ge=0, le=1_000_000)] | None = None
    guardrails: tuple[Guardrail, ...] = ()
    regression: RegressionSettings = RegressionSettings()

    @property
    def needs_whole_episodes(self) -> bool:
        return any(guardrail.set == "episodes" for guardrail in self.guardrails)

    def require_playable(self, whole_episodes: int) -> None:
        if self.needs_whole_episodes and not whole_episodes:
            raise InputError("promote.guardrails judge whole episodes, but evaluate.episodes is 0. Raise it.")
