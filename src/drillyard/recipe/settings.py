"""Every key of a recipe, with its default and its limits."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

# Kubeflow carries numbers as doubles, which hold no larger whole number exactly.
MAX_SEED = 2**53


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number.")
    return value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Real = Annotated[float, BeforeValidator(_not_boolean)]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_list), Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class EnvSettings(Section):
    id: str = Field(min_length=1)
    difficulty: Names | None = None
    options: dict[str, Any] = {}
    files: Annotated[tuple[str, ...], BeforeValidator(_as_list)] = ()


class ModelSettings(Section):
    base: str = Field("HuggingFaceTB/SmolLM2-135M-Instruct", min_length=1)
    revision: str = "main"
    load_in_4bit: bool = False


class ScenarioSettings(Section):
    train: Whole = Field(512, ge=1, le=1_000_000)
    heldout: Whole = Field(200, ge=1, le=1_000_000)
    start: Literal["middle", "beginning"] = "middle"
    horizon: Annotated[Whole, Field(ge=1)] | None = 1


class CheckSettings(Section):
    scenarios: Whole = Field(200, ge=16, le=100_000)
    margin: Real = Field(0.5, gt=0, le=1)


class DecodingSettings(Section):
    grammar: bool = True


class LoraSettings(Section):
    rank: Whole = Field(16, ge=1, le=1024)
    alpha: Whole = Field(32, ge=1)
    targets: Names = ("all-linear",)

    @field_validator("targets")
    @classmethod
    def _no_embeddings(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        if any(word in target for target in targets for word in ("lm_head", "embed", "wte")):
            raise ValueError(
                "embeddings and the output head are often one tied matrix, which an adapter cannot be merged into. "
                "Name layers inside the blocks, such as q_proj, or train all weights with lora: null."
            )
        if "all-linear" in targets and len(targets) > 1:
            raise ValueError("all-linear already covers the other layers. Use it alone.")
        return targets


class TrlSettings(Section):
    """The GRPOConfig settings that keep their meaning on Drillyard's training path."""

    beta: Real = Field(0.0, ge=0)
    temperature: Real = Field(1.0, gt=0)
    warmup_steps: Real = Field(0, ge=0)
    weight_decay: Real = Field(0.0, ge=0)
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    optim: Literal["adamw_torch_fused", "adamw_torch", "adamw_8bit", "adafactor", "sgd"] = "adamw_torch_fused"
    adam_beta1: Real = Field(0.9, ge=0, lt=1)
    adam_beta2: Real = Field(0.999, ge=0, lt=1)
    adam_epsilon: Real = Field(1e-8, gt=0)
    max_grad_norm: Real = Field(1.0, ge=0)
    loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated_completions: bool = False
    use_bias_correction_kl: bool = True
    activation_checkpointing: bool = False


class TrainSettings(Section):
    warm_start_steps: Whole = Field(0, ge=0, le=1_000_000)
    warm_start_from: Literal["legal", "expert"] = "legal"
    warm_start_learning_rate: Real = Field(1e-3, gt=0, le=1)
    steps: Whole = Field(100, ge=1, le=1_000_000)
    scenarios_per_step: Whole = Field(8, ge=1, le=4096)
    group_size: Whole = Field(8, le=1024)
    max_new_tokens: Whole = Field(32, ge=1, le=32_768)
    learning_rate: Real = Field(3e-4, gt=0, le=1)
    entropy_bonus: Real = Field(0.0, ge=0)
    max_flat_steps: Whole = Field(20, ge=1)
    checkpoint_every: Whole = Field(20, ge=1)
    lora: LoraSettings | None = LoraSettings()
    trl: TrlSettings = TrlSettings()

    @field_validator("group_size")
    @classmethod
    def _comparable(cls, size: int) -> int:
        if size < 2:
            raise ValueError("GRPO compares completions within a group. Use 2 or more.")
        return size


class ComputeSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    engine: Literal["tree", "plain"] = "tree"
    token_budget: Whole = Field(1024, ge=1)


class EvaluateSettings(Section):
    episodes: Whole = Field(6, ge=0, le=100_000)
    unconstrained: Whole = Field(16, ge=0)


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


class PromoteSettings(Section):
    confidence: Real = Field(0.99, ge=0.5, lt=1)
    min_gain: Real = Field(0.01, ge=0)
    min_scenarios: Whole = Field(100, ge=2)


class Recipe(Section):
    version: Literal[1] = 1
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
