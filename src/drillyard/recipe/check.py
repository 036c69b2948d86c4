"""Settings of the reward check."""

from pydantic import Field

from drillyard.recipe.section import Real, Section, Whole


class CheckSettings(Section):
    scenarios: Whole = Field(200, ge=16, le=100_000)
    margin: Real = Field(0.5, gt=0, le=1)
