"""Settings of training, and of the hardware that it runs on."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from drillyard.recipe.section import Names, Real, Section, Whole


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


class VllmSettings(Section):
    #: A server that `vllm serve` runs; without one, vLLM shares each training GPU.
    url: str | None = Field(None, pattern=r"^https?://\S+$")
    gpu_memory_utilization: Real = Field(0.3, gt=0, lt=1)
    max_model_length: Annotated[Whole, Field(ge=1)] | None = None


class TrainSettings(Section):
    continue_from: Literal["champion"] | None = None
    warm_start_steps: Whole = Field(0, ge=0, le=1_000_000)
    warm_start_from: Literal["legal", "expert"] = "legal"
    warm_start_file: str | None = Field(None, min_length=1)
    warm_start_learning_rate: Real = Field(1e-3, gt=0, le=1)
    steps: Whole = Field(100, ge=0, le=1_000_000)
    scenarios_per_step: Whole = Field(8, ge=1, le=4096)
    group_size: Whole = Field(8, le=1024, json_schema_extra={"minimum": 2})
    max_new_tokens: Whole = Field(32, ge=1, le=32_768)
    learning_rate: Real = Field(3e-4, gt=0, le=1)
    entropy_bonus: Real = Field(0.0, ge=0)
    max_flat_steps: Whole = Field(20, ge=1)
    checkpoint_every: Whole = Field(20, ge=1)
    validate_every: Whole = Field(0, ge=0)
    logged_rollouts: Whole = Field(2, ge=0)
    tensorboard: bool = False
    vllm: VllmSettings | None = None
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
    #: Training processes on this machine; by default, one for each GPU.
    processes: Annotated[Whole, Field(ge=1, le=64)] | None = None

    def arithmetic(self) -> dict[str, str]:
        """The settings that results depend on. The others only cut the same work differently."""
        return self.model_dump(include={"device", "precision", "engine"})
