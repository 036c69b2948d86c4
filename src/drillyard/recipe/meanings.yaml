# What each key means, for editors and for docs/recipes.md. `make docs` copies it there.
version: The version of the recipe format.
name: The registered model's name, and MLflow's experiment.
seed: Decides the scenarios, the adapter's first values and all sampling.
env.id: A built-in or installed name, `file.py:Class`, `dataset` or `openenv`.
env.difficulty: The levels to draw from; by default all.
env.options: The environment's own settings.
env.files: Further files and folders that the task's code needs.
env.roles: The roles to train and score; by default all.
env.others: Who plays the other seats in training.
env.max_turns: A seat that has had this many turns forfeits.
model.base: The model to train, or a PEFT adapter for one, as a Hub id, a folder or an `s3://` prefix.
model.revision: A branch, tag or commit on the Hub.
model.adapter: A PEFT adapter of your own for `model.base`. Training starts from it, and the registered model includes it.
model.original: The 16-bit original of a 4-bit `model.base`; by default its name without `-bnb-4bit`.
model.chat_template: A Jinja file that replaces the model's chat template, or `none` for plain text.
model.load_in_4bit: Train on a 4-bit copy of the base (QLoRA).
scenarios.train: Training scenarios.
scenarios.heldout: Scenarios for evaluation and the gate.
scenarios.validation: Scenarios for `train.validate_every`.
scenarios.start: Where in a simulator's episode a scenario starts.
scenarios.horizon: How many of a simulator's steps a scenario covers; `null` runs to the end.
check.scenarios: Training scenarios that the scripted policies play.
check.margin: The expert's least lead over a blind policy, as a share of its lead over random play.
check.turns: Roughly how many turns the check plays.
check.waive: "`finding: reason` for each finding that shall not stop the run."
decoding.grammar: Sample only answers that fit the turn's JSON schema.
decoding.tools: The model's own tool format where it can be used, or always plain JSON.
decoding.reasoning_tokens: The most tokens of thought before an action.
decoding.max_context_tokens: The most tokens of a prompt and its answer; by default the model's limit.
decoding.date: The date that a chat template prints; by default the day on which the run began.
train.continue_from: Start from the champion's adapter.
train.warm_start_steps: Supervised steps before GRPO. With `train.warm_start_file`, 0 means one pass over the file.
train.warm_start_from: The script that the warm start imitates.
train.warm_start_file: A file of supervised examples that the warm start imitates instead of a script.
train.warm_start_learning_rate: The warm start's peak learning rate.
train.steps: GRPO's optimiser steps; 0 for a supervised run.
train.scenarios_per_step: Scenarios in a step.
train.group_size: Rollouts of each scenario, at least 2.
train.max_new_tokens: The most tokens of one action.
train.learning_rate: GRPO's peak learning rate.
train.entropy_bonus: The weight of a term that keeps exploration alive.
train.max_flat_steps: Stop after this many steps in a row in which every group is flat.
train.checkpoint_every: Steps between checkpoints.
train.validate_every: Steps between validation rounds; 0 for none.
train.logged_rollouts: Episodes of each step that are kept as text.
train.tensorboard: Write TensorBoard events too.
train.vllm: Sample rollouts with vLLM; `{}` runs it on the training GPUs.
train.vllm.url: A vLLM server to use instead.
train.vllm.gpu_memory_utilization: vLLM's share of each training GPU's memory.
train.vllm.max_model_length: The longest conversation that vLLM makes room for there.
train.lora: The adapter; `null` trains all weights.
train.lora.rank: Its rank.
train.lora.alpha: Its update is scaled by alpha over rank.
train.lora.targets: The layers that it changes, such as `[q_proj, v_proj]`.
train.trl.beta: The weight of the KL term.
train.trl.temperature: The temperature of rollouts. Evaluation is greedy.
train.trl.warmup_steps: Steps of warm-up; below 1, a share of all steps.
train.trl.weight_decay: Weight decay.
train.trl.lr_scheduler_type: The learning rate's schedule.
train.trl.optim: The optimiser.
train.trl.adam_beta1: Adam's first decay rate.
train.trl.adam_beta2: Adam's second decay rate.
train.trl.adam_epsilon: Adam's epsilon.
train.trl.max_grad_norm: Gradients are clipped to this norm; 0 turns that off.
train.trl.loss_type: How TRL normalises the loss.
train.trl.scale_rewards: Whose standard deviation divides the advantages.
train.trl.mask_truncated_completions: Leave answers that were cut off out of the loss.
train.trl.use_bias_correction_kl: TRL's unbiased gradient of the KL term.
train.trl.activation_checkpointing: Compute activations again in the backward pass, to save memory.
compute.device: Where models run.
compute.precision: The arithmetic of training and evaluation.
compute.engine: The prefix tree, or padded batches.
compute.token_budget: The most tokens in one pass of the update, unless a conversation is longer. Lower it to save memory.
compute.processes: Training processes on a machine; by default one for each GPU.
evaluate.episodes: Whole held-out episodes that each policy plays as well.
evaluate.unconstrained: Held-out scenarios that each model also plays without the grammar.
publish.dtype: The merged model's weights.
publish.tolerance: How far the merged model may be from the adapter, as a share of what training changed.
publish.hub_repo: Push each version to this repository on the Hub.
publish.hub_private: Whether that repository must be private.
promote.automatic: If false, a version that passes waits for `drillyard promote`.
promote.confidence: Of the gate's intervals.
promote.min_gain: The least gain in return; by default 2% of the returns' standard deviation.
promote.min_scenarios: With fewer held-out scenarios the gate declines.
promote.confirm_scenarios: Fresh scenarios that confirm a winner; by default as many as are held out, and 0 for none.
promote.guardrails: Limits on metrics that a winner must keep.
promote.regression.scenarios: The size of the frozen regression set; 0 for none.
promote.regression.max_drop: The loss on that set that is tolerated.
promote.regression.label: Another label freezes a new set.
