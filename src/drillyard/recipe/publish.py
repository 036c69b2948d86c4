"""Settings of the merged model."""

import re
from typing import Literal

from pydantic import Field, field_validator

from drillyard.recipe.section import Real, Section

_HUB_REPO = re.compile(r"(?!.*(--|\.\.|\.git$))\w([\w.-]*\w)?/\w([\w.-]{0,94}\w)?", re.ASCII)


class PublishSettings(Section):
    dtype: Literal["bfloat16", "float16"] = "bfloat16"
    tolerance: Real = Field(0.25, gt=0, lt=0.5)
    hub_repo: str | None = None
    hub_private: bool = True

    @field_validator("hub_repo")
    @classmethod
    def _names_a_repository(cls, repo: str | None) -> str | None:
        if repo is not None and not _HUB_REPO.fullmatch(repo):
            raise ValueError("that names no repository on the Hub. Write OWNER/NAME, such as my-team/router.")
        return repo
