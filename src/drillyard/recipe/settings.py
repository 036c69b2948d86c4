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


class ModelSettings(Section):
    base: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    """The model to train, or a PEFT adapter for one, as a Hub id, a folder or an `s3://` prefix."""
    revision: str = "main"
    """The branch, tag or commit of `model.base` on the Hub."""
    adapter: str | None = Field(None, min_length=1)
    """Your own PEFT adapter for `model.base`. Training starts from it, and the registered model includes it."""
    original: str | None = Field(None, min_length=1)
    """The 16-bit original of a 4-bit `model.base`. By default, it is the same name without `-bnb-4bit`."""
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja file that replaces the model's chat template, or `none` for plain text."""
    load_in_4bit: bool = False
    """Whether to train on a 4-bit copy of the base model (QLoRA)."""

    @property
    def reads_s3(self) -> bool:
        return any(str(name).startswith("s3://") for name in (self.base, self.adapter, self.original))


class ScenarioSettings(Section):
    train: Whole = Field(512, ge=1, le=1_000_000)
    """The number of training scenarios."""
    heldout: Whole = Field(200, ge=1, le=1_000_000)
    """The number of held-out scenarios that evaluation and the gate play."""
    validation: Whole = Field(64, ge=1, le=1_000_000)
    """The number of scenarios that each validation round plays."""
    start: Literal["middle", "beginning"] = "middle"
    """Where in a simulator's episode a scenario starts."""
    horizon: Annotated[Whole, Field(ge=1)] | None = 1
    """How many of a simulator's steps a scenario covers. With `null`, it runs to the end."""


class EvaluateSettings(Section):
    episodes: Whole = Field(6, ge=0, le=100_000)
    """The number of whole held-out episodes that each policy plays, besides the scenarios."""
    unconstrained: Whole = Field(16, ge=0)
    """The number of held-out scenarios that each model also plays without the grammar."""


class Recipe(Section):
    version: FirstVersion = 1
    """The version of the recipe format."""
    name: str
    """The name of the registered model, and of its experiment in MLflow."""
    seed: Whole = Field(3407, ge=0, le=MAX_SEED)
    """The seed for the scenarios, the adapter's first values and all sampling."""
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
