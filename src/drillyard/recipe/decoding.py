"""How a model's answers are sampled, in training, evaluation and serving alike."""

import datetime
from typing import Literal

from pydantic import Field

from drillyard.recipe.section import Section, Whole


class DecodingSettings(Section):
    grammar: bool = True
    tools: Literal["auto", "plain"] = "auto"
    reasoning_tokens: Whole = Field(0, ge=0, le=32_768)
    max_context_tokens: Whole | None = Field(None, ge=1)
    date: datetime.date | None = None
