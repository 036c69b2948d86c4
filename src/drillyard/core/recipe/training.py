"""Settings of training, and of the hardware that it runs on."""

from math import ceil
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from drillyard.core.recipe.section import Names, Real, Section, Texts, Unkeyed, Whole

#: TRL's own rates for GRPO and for supervised training. A LoRA adapter needs far higher ones.
ALL_WEIGHTS_RATES = {"learning_rate": 1e-6, "warm_start_learning_rate": 2e-5}
#: By default, a training of at least this many steps is validated.
VALIDATED_STEPS = 40
VALIDATION_ROUNDS = 4
#: The first step of a warm-up learns nothing, so a short training gets a shorter one.
WARMUP_STEPS = 5
STEPS_PER_WARMUP_STEP = 5
#: What TRL takes for settings that are null by default here, since writing one out chooses GRPO or
#: AdamW.
TRL_DEFAULTS = {
    "optim": "adamw_torch_fused",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "loss_type": "dapo",
    "epsilon": 0.2,
    "importance_sampling_level": "token",
}
TRACKERS = (
    "none",
    "mlflow",
    "tensorboard",
    "wandb",
    "trackio",
    "comet_ml",
    "clearml",
    "swanlab",
    "dvclive",
)

Optimiser = Literal["adamw_torch_fused", "adamw_torch", "adamw_8bit", "adafactor", "sgd", "muon"]


class LoraSettings(Section):
    rank: Whole = Field(16, ge=1, le=1024)
    """The rank of the LoRA adapter. Under `ranking` and `dagger`, the default is 32, with an alpha
    of 64."""
    alpha: Whole = Field(32, ge=1)
    """The LoRA adapter's update is scaled by this number over the rank."""
    targets: Names = ("all-linear",)
    """The layers that the LoRA adapter changes, such as `[q_proj, v_proj]`."""

    @field_validator("targets")
    @classmethod
    def _no_embeddings(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        if any(word in target for target in targets for word in ("lm_head", "embed", "wte")):
            raise ValueError(
                "embeddings and the output head are often one tied matrix, which an adapter cannot "
                "be merged into. Name layers inside the blocks, such as q_proj, or train all "
                "weights with lora: null."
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
    top_p: Real = Field(1.0, gt=0, le=1)
    """Training rollouts draw only from the likeliest tokens that together have this probability."""
    top_k: Whole = Field(0, ge=0)
    """Training rollouts draw only from this many of the likeliest tokens. With 0, they draw from
    all."""
    min_p: Annotated[Real, Field(ge=0, le=1)] | None = None
    """Training rollouts draw no token whose probability is below this share of the likeliest
    token's."""
    num_train_epochs: Annotated[Real, Field(gt=0, le=10_000)] | None = None
    """The number of passes over the training scenarios. If it is set, it replaces `train.steps`."""
    num_iterations: Whole = Field(1, ge=1, le=64)
    """The number of optimiser steps on each batch of rollouts. Each of them counts towards
    `train.steps`."""
    warmup_steps: Real = Field(WARMUP_STEPS, ge=0)
    """The number of steps over which the learning rate rises. A value below 1 is a share of all
    steps. The default is at most a fifth of `train.steps`, and 0 under the `constant` schedule."""
    weight_decay: Real = Field(0.0, ge=0)
    """The optimiser's weight decay."""
    lr_scheduler_type: Literal[
        "linear", "cosine", "constant", "constant_with_warmup", "warmup_stable_decay"
    ] = "linear"
    """The schedule of the learning rate. `warmup_stable_decay` falls to 0 over the last 40% of the
    steps, and is the default under `ranking` and `dagger`."""
    optim: Optimiser | None = None
    """The optimiser of `train.steps`. By default, AdamW; for an adapter under `ranking` or
    `dagger`, `muon`."""
    adam_beta1: Annotated[Real, Field(ge=0, lt=1)] | None = None
    """The decay rate of Adam's first moment; by default, 0.9. Setting it chooses AdamW."""
    adam_beta2: Annotated[Real, Field(ge=0, lt=1)] | None = None
    """The decay rate of Adam's second moment; by default, 0.999. Setting it chooses AdamW."""
    adam_epsilon: Annotated[Real, Field(gt=0)] | None = None
    """The small number that Adam adds to its denominator; by default, 1e-8. Setting it chooses
    AdamW."""
    max_grad_norm: Real = Field(1.0, ge=0)
    """Gradients are clipped to this norm. With 0, they are not clipped."""
    loss_type: (
        Literal["dapo", "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"] | None
    ) = None
    """Which of TRL's losses is minimised; by default, `dapo`. Setting it chooses GRPO."""
    epsilon: Annotated[Real, Field(ge=0)] | None = None
    """How far below 1 the probability ratio may go, from a batch's second iteration on; by default,
    0.2."""
    epsilon_high: Annotated[Real, Field(ge=0)] | None = None
    """How far above 1 the ratio may go; by default, `epsilon`. For the `cispo` loss, it is the
    largest ratio itself."""
    importance_sampling_level: Literal["token", "sequence"] | None = None
    """Whether each token has its own probability ratio, as by default, or an episode's share their
    mean (GSPO)."""
    vllm_importance_sampling_mode: Literal[
        "sequence_mask", "sequence_truncate", "token_mask", "token_truncate"
    ] = "token_truncate"
    """Rollouts from vLLM are weighted by how much likelier the trained model finds them than vLLM
    did. This says whether the weight is an episode's or a token's, and whether one beyond its
    bounds is zeroed or cut to them."""
    vllm_importance_sampling_clip_max: Annotated[Real, Field(gt=0)] | None = 3.0
    """The upper bound of the weight that corrects for vLLM."""
    vllm_importance_sampling_clip_min: Annotated[Real, Field(ge=0)] | None = None
    """The lower bound of the weight that corrects for vLLM."""
    scale_rewards: Literal["group", "batch", "none"] = "batch"
    """Whether advantages are divided by the standard deviation of the group, of the batch or of
    neither."""
    mask_truncated_completions: bool = False
    """Whether an episode with an answer that was cut off is left out of the loss."""
    use_bias_correction_kl: bool = True
    """Whether to use TRL's unbiased gradient of the KL penalty."""
    activation_checkpointing: bool = False
    """Whether to save memory by computing activations again in the backward pass."""
    report_to: Unkeyed[Texts] = ()
    """Further trackers that get the training metrics, such as `tensorboard` or `wandb`. MLflow
    always does."""

    @field_validator("report_to")
    @classmethod
    def _known_trackers(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not set(names) <= set(TRACKERS):
            raise ValueError(f"it may name only {', '.join(TRACKERS)}.")
        return names

    def with_defaults(self) -> Self:
        """These settings with TRL's own default in the place of each that is left open."""
        defaults = {
            name: value for name, value in TRL_DEFAULTS.items() if getattr(self, name) is None
        }
        return self.model_copy(update=defaults)


class VllmSettings(Section):
    url: Unkeyed[str | None] = Field(None, pattern=r"^https?://\S+$")
    """The address of a vLLM server to sample from, instead of the training GPUs."""
    shared_folder: Unkeyed[str | None] = Field(None, min_length=1)
    """A folder for the adapter that the server at `url` sees under the same path. By default, a
    temporary one."""
    gpu_memory_utilization: Unkeyed[Annotated[Real, Field(gt=0, lt=1)] | None] = None
    """The share of each GPU's memory that vLLM takes while it samples. By default, it takes what is
    free."""
    tensor_parallel_size: Unkeyed[Annotated[Whole, Field(ge=1, le=64)] | None] = None
    """The number of GPUs that one copy of vLLM spans. By default it is one, or with `compute.shard`
    all of them."""


class TrainSettings(Section):
    method: Literal["auto", "grpo", "ranking", "dagger"] = "auto"
    """How a step learns. `auto` is `ranking` where the task's answers can be listed and played, and
    otherwise mostly `grpo`."""
    continue_from: Unkeyed[Literal["champion"] | None] = None
    """With `champion`, training starts from the champion's adapter."""
    resume_after_change: Unkeyed[bool] = False
    """Whether to go on from a checkpoint that was trained before the task's code changed. The
    lineage says so."""
    warm_start_steps: Whole = Field(0, ge=0, le=1_000_000)
    """The number of supervised steps before `train.steps`. With `train.warm_start_file`, 0 means
    one pass."""
    warm_start_from: Literal["legal", "expert"] = "legal"
    """The script that the warm start imitates."""
    warm_start_file: Unkeyed[str | None] = Field(None, min_length=1)
    """A file of supervised examples that the warm start imitates instead of a script."""
    warm_start_learning_rate: Real = Field(5e-4, gt=0, le=1)
    """The peak learning rate of the warm start. With `train.lora: null`, the default is 2e-5."""
    steps: Whole = Field(100, ge=0, le=1_000_000)
    """The number of optimiser steps after the warm start. With 0, the run is supervised only."""
    scenarios_per_step: Whole = Field(8, ge=1, le=4096)
    """The number of scenarios in each training step."""
    group_size: Whole = Field(8, le=1024, json_schema_extra={"minimum": 2})
    """The number of rollouts of each scenario, which GRPO compares with each other."""
    max_new_tokens: Whole = Field(32, ge=1, le=32_768)
    """The most tokens of one action."""
    learning_rate: Real = Field(3e-4, gt=0, le=1)
    """The peak learning rate after the warm start. With `train.lora: null`, the default is 1e-6."""
    entropy_bonus: Real = Field(0.0, ge=0)
    """The weight of the entropy term, which keeps the model exploring."""
    form_weight: Real = Field(0.1, ge=0)
    """The weight of the term that teaches a model to answer without its grammar. With 0, no form
    steps follow."""
    drift_weight: Real = Field(0.0, ge=0)
    """The weight of the term that keeps the model's answers to everyday prompts close to its
    base's. Try 1."""
    max_flat_steps: Whole = Field(20, ge=1)
    """Training stops after this many steps in a row in which no group's rewards differ."""
    checkpoint_every: Unkeyed[Whole] = Field(20, ge=1)
    """The number of steps between checkpoints. One is also saved when 15 minutes have passed."""
    validate_every: Annotated[Whole, Field(ge=0)] | None = None
    """The number of steps between validation rounds, or 0 for none. By default, 40 steps or more
    get four rounds."""
    vllm: VllmSettings | None = None
    """Settings for vLLM. Giving any, or `{}`, chooses vLLM as the sampler."""
    lora: LoraSettings | None = LoraSettings()
    """The LoRA adapter's settings. With `null`, all weights are trained."""
    trl: TrlSettings = TrlSettings()

    def total_steps(self, scenarios: int) -> int:
        """The number of optimiser steps, given the number of training scenarios."""
        if self.trl.num_train_epochs is None:
            return self.steps
        batches = max(1, scenarios // self.scenarios_per_step)
        return ceil(self.trl.num_train_epochs * batches * self.trl.num_iterations)

    def validation_interval(self, scenarios: int) -> int:
        """The number of steps between validation rounds, or 0."""
        if self.validate_every is not None:
            return self.validate_every
        steps = self.total_steps(scenarios)
        return ceil(steps / VALIDATION_ROUNDS) if steps >= VALIDATED_STEPS else 0

    def _dependent_defaults(self) -> dict[str, Any]:
        warmup_steps = min(WARMUP_STEPS, self.steps // STEPS_PER_WARMUP_STEP)
        if self.trl.lr_scheduler_type == "constant":
            warmup_steps = 0
        defaults = {"trl.warmup_steps": float(warmup_steps)}
        if self.lora is None:
            defaults |= ALL_WEIGHTS_RATES
        return defaults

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
    sampler: Literal["auto", "builtin", "vllm"] = "auto"
    """What writes the answers. `auto` is vLLM with `train.vllm`, or for long answers on a GPU that
    has it."""
    token_budget: Unkeyed[Annotated[Whole, Field(ge=1)] | None] = None
    """The most tokens in one pass of the update. By default it is 1,024 on a CPU, and what fits on
    a GPU."""
    shard: Unkeyed[bool] = False
    """Whether to split the model over a machine's GPUs (FSDP2), for one that is too large for a
    single GPU."""
    processes: Unkeyed[Annotated[Whole, Field(ge=1, le=64)] | None] = None
    """The number of training processes on a machine. By default, there is one for each GPU."""
