"""Settings of the merged model."""

from typing import Literal

from pydantic import Field, field_validator

from drillyard.recipe.section import Real, Section


class PublishSettings(Section):
    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    tolerance: Real = Field(0.25, gt=0, lt=0.5)
    hub_repo: str | None = None

    @field_validator("hub_repo")
    @classmethod
    def _no_push(cls, repo: str | None) -> str | None:
        if repo is not None:
            raise ValueError("this version cannot push to the Hub. Use null, and upload the model with `hf upload`.")
        return repo
