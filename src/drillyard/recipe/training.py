"""Settings of training, and of the hardware that it runs on."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from drillyard.recipe.section import Names, Real, Section, Whole


class LoraSettings(Section):
    rank: Whole = Field(16, ge=1, le=1024)
    """The rank of the LoRA adapter."""
    alpha: Whole = Field(32, ge=1)
    """The LoRA adapter's update is scaled by this number over the rank."""
    targets: Names = ("all-linear",)
    """The layers that the LoRA adapter changes, such as `[q_proj, v_proj]`."""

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
    """The weight of the KL penalty, which keeps the model near its start."""
    temperature: Real = Field(1.0, gt=0)
    """The sampling temperature of training rollouts. Evaluation is greedy."""
    warmup_steps: Real = Field(0, ge=0)
    """The number of steps over which the learning rate rises. A value below 1 is a share of all steps."""
    weight_decay: Real = Field(0.0, ge=0)
    """The optimiser's weight decay."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """The schedule of the learning rate."""
    optim: Literal["adamw_torch_fused", "adamw_torch", "adamw_8bit", "adafactor", "sgd"] = "adamw_torch_fused"
    """The optimiser."""
    adam_beta1: Real = Field(0.9, ge=0, lt=1)
    """The decay rate of Adam's first moment."""
    adam_beta2: Real = Field(0.999, ge=0, lt=1)
    """The decay rate of Adam's second moment."""
    adam_epsilon: Real = Field(1e-8, gt=0)
    """The small number that Adam adds to its denominator."""
    max_grad_norm: Real = Field(1.0, ge=0)
    """Gradients are clipped to this norm. With 0, they are not clipped."""
    loss_type: Literal["dapo", "grpo", "bnpo", "dr_grpo"] = "dapo"
    """How TRL normalises the loss over tokens and answers."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whether advantages are divided by the standard deviation of the group, of the batch or of neither."""
    mask_truncated_completions: bool = False
    """Whether to leave answers that were cut off out of the loss."""
    use_bias_correction_kl: bool = True
    """Whether to use TRL's unbiased gradient of the KL penalty."""
    activation_checkpointing: bool = False
    """Whether to save memory by computing activations again in the backward pass."""


class VllmSettings(Section):
    url: str | None = Field(None, pattern=r"^https?://\S+$")
    """The address of a vLLM server to sample from, instead of the training GPUs."""
    gpu_memory_utilization: Real = Field(0.3, gt=0, lt=1)
    """The share of each training GPU's memory that vLLM takes."""
    max_model_length: Annotated[Whole, Field(ge=1)] | None = None
    """The longest conversation, in tokens, that vLLM makes room for on the training GPUs."""


class TrainSettings(Section):
    continue_from: Literal["champion"] | None = None
    """With `champion`, training starts from the champion's adapter."""
    warm_start_steps: Whole = Field(0, ge=0, le=1_000_000)
    """The number of supervised steps before GRPO. With `train.warm_start_file`, 0 means one pass over the file."""
    warm_start_from: Literal["legal", "expert"] = "legal"
    """The script that the warm start imitates."""
    warm_start_file: str | None = Field(None, min_length=1)
    """A file of supervised examples that the warm start imitates instead of a script."""
    warm_start_learning_rate: Real = Field(1e-3, gt=0, le=1)
    """The peak learning rate of the warm start."""
    steps: Whole = Field(100, ge=0, le=1_000_000)
    """The number of GRPO's optimiser steps. With 0, the run is supervised only."""
    scenarios_per_step: Whole = Field(8, ge=1, le=4096)
    """The number of scenarios in each training step."""
    group_size: Whole = Field(8, le=1024, json_schema_extra={"minimum": 2})
    """The number of rollouts of each scenario, which GRPO compares with each other."""
    max_new_tokens: Whole = Field(32, ge=1, le=32_768)
    """The most tokens of one action."""
    learning_rate: Real = Field(3e-4, gt=0, le=1)
    """The peak learning rate of GRPO."""
    entropy_bonus: Real = Field(0.0, ge=0)
    """The weight of the entropy term, which keeps the model exploring."""
    max_flat_steps: Whole = Field(20, ge=1)
    """Training stops after this many steps in a row in which no group's rewards differ."""
    checkpoint_every: Whole = Field(20, ge=1)
    """The number of steps between checkpoints."""
    validate_every: Whole = Field(0, ge=0)
    """The number of steps between validation rounds. With 0, there are none."""
    logged_rollouts: Whole = Field(2, ge=0)
    """The number of each step's episodes that are kept as text."""
    tensorboard: bool = False
    """Whether to write TensorBoard events as well."""
    vllm: VllmSettings | None = None
    """Settings for sampling rollouts with vLLM. With `{}`, vLLM shares the training GPUs."""
    lora: LoraSettings | None = LoraSettings()
    """The LoRA adapter's settings. With `null`, all weights are trained."""
    trl: TrlSettings = TrlSettings()

    def shaping(self) -> dict[str, Any]:
        """The settings that the result depends on. The files that two of them name count by their contents."""
        unshaping = {"checkpoint_every", "tensorboard", "continue_from", "warm_start_file"}
        return self.model_dump(mode="json", exclude=unshaping)

    @field_validator("group_size")
    @classmethod
    def _comparable(cls, size: int) -> int:
        if size < 2:
            raise ValueError("GRPO compares completions within a group. Use 2 or more.")
        return size


class ComputeSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """The device that models run on."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The number format that training and evaluation compute in."""
    engine: Literal["tree", "plain"] = "tree"
    """Whether a group's rollouts share their common prefix in a tree, or run as a padded batch."""
    token_budget: Whole = Field(1024, ge=1)
    """The most tokens in one pass of the update, unless one conversation is longer. Lower it to save memory."""
    processes: Annotated[Whole, Field(ge=1, le=64)] | None = None
    """The number of training processes on a machine. By default, there is one for each GPU."""

    def arithmetic(self) -> dict[str, str]:
        """The settings that results depend on. The others only cut the same work differently."""
        return self.model_dump(include={"device", "precision", "engine"})
