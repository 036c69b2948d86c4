"""Settings of the promotion gate."""

from pydantic import Field

from drillyard.recipe.section import Real, Section, Whole


class PromoteSettings(Section):
    confidence: Real = Field(0.99, ge=0.5, lt=1)
    min_gain: Real = Field(0.01, ge=0)
    min_scenarios: Whole = Field(100, ge=2)
