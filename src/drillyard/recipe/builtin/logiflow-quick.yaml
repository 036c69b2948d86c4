# Freight routing on two CPU cores, in minutes.
name: logiflow-quick
env:
  id: logiflow
  options: {sight: 1}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
scenarios: {train: 512, heldout: 200}
train:
  warm_start_steps: 8
  steps: 40
  scenarios_per_step: 8
  group_size: 8
  max_new_tokens: 32
  learning_rate: 3.0e-4
  entropy_bonus: 0.2
  # Where both exits are alike, scaling by the group's own spread would blow noise up to the size of a real lesson.
  trl: {scale_rewards: batch, warmup_steps: 5}
compute: {token_budget: 768}
evaluate: {episodes: 3}
