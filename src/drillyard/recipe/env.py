"""Settings that name an environment."""

from typing import Any, Literal

from pydantic import Field

from drillyard.recipe.section import Names, Section, Texts, Whole


def env_name(env_id: str) -> str:
    """An environment's name, without the path of a user's file, which may move."""
    return env_id.rpartition(":")[2]


class EnvSettings(Section):
    id: str = Field(min_length=1)
    """The environment: a built-in or installed name, `file.py:Class`, `dataset` or `openenv`."""
    difficulty: Names | None = None
    """The difficulty levels that scenarios are drawn from. By default, all of them."""
    options: dict[str, Any] = {}
    """The environment's own settings."""
    files: Texts = ()
    """Further files and folders that the environment's code needs."""
    roles: Names | None = None
    """The roles that the model is trained and scored in. By default, all of them."""
    others: Literal["scripted", "model"] = "scripted"
    """Who plays the other seats during training."""
    max_turns: Whole = Field(1000, ge=1, le=100_000)
    """The most turns that a seat gets. It forfeits the episode after that."""

    @property
    def name(self) -> str:
        return env_name(self.id)
