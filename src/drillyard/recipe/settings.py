"""A whole recipe, and its sections that describe the task."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from drillyard.recipe.check import CheckSettings
from drillyard.recipe.decoding import DecodingSettings
from drillyard.recipe.promote import PromoteSettings
from drillyard.recipe.publish import PublishSettings
from drillyard.recipe.section import FirstVersion, Names, Section, Texts, Whole
from drillyard.recipe.training import ComputeSettings, TrainSettings

# Kubeflow carries numbers as doubles, which hold no larger whole number exactly.
MAX_SEED = 2**53


def env_name(env_id: str) -> str:
    """Without the path of a user's file, which may move."""
    return env_id.rpartition(":")[2]


class EnvSettings(Section):
    id: str = Field(min_length=1)
    difficulty: Names | None = None
    options: dict[str, Any] = {}
    files: Texts = ()
    roles: Names | None = None
    others: Literal["scripted", "model"] = "scripted"
    max_turns: Whole = Field(1000, ge=1, le=100_000)

    @property
    def name(self) -> str:
        return env_name(self.id)


class ModelSettings(Section):
    base: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    revision: str = "main"
    adapter: str | None = Field(None, min_length=1)
    original: str | None = Field(None, min_length=1)
    chat_template: str | None = Field(None, min_length=1)
    load_in_4bit: bool = False

    @property
    def reads_s3(self) -> bool:
        return any(str(name).startswith("s3://") for name in (self.base, self.adapter, self.original))


class ScenarioSettings(Section):
    train: Whole = Field(512, ge=1, le=1_000_000)
    heldout: Whole = Field(200, ge=1, le=1_000_000)
    validation: Whole = Field(64, ge=1, le=1_000_000)
    start: Literal["middle", "beginning"] = "middle"
    horizon: Annotated[Whole, Field(ge=1)] | None = 1


class EvaluateSettings(Section):
    episodes: Whole = Field(6, ge=0, le=100_000)
    unconstrained: Whole = Field(16, ge=0)


class Recipe(Section):
    version: FirstVersion = 1
    name: str
    seed: Whole = Field(3407, ge=0, le=MAX_SEED)
    env: EnvSettings
    model: ModelSettings = ModelSettings()
    scenarios: ScenarioSettings = ScenarioSettings()
    check: CheckSettings = CheckSettings()
    decoding: DecodingSettings = DecodingSettings()
    train: TrainSettings = TrainSettings()
    compute: ComputeSettings = ComputeSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    publish: PublishSettings = PublishSettings()
    promote: PromoteSettings = PromoteSettings()

    @field_validator("name")
    @classmethod
    def _fits_uris_and_paths(cls, name: str) -> str:
        plain = name.isascii() and name[:1].isalnum() and all(c.isalnum() or c in "._-" for c in name)
        if not plain or len(name) > 100:
            raise ValueError("it becomes part of model URIs. Use up to 100 letters, digits, dots, - and _.")
        return name

    @field_validator("env", mode="before")
    @classmethod
    def _bare_id(cls, env: object) -> object:
        return {"id": env} if isinstance(env, str) else env
