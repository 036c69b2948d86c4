# Whole delivery shifts with all six tools, sized for one 16 GB GPU.
name: dispatch
env:
  id: dispatch
  max_turns: 20
model: {base: Qwen/Qwen3-1.7B}
scenarios: {train: 512, heldout: 300, start: beginning, horizon: null}
train:
  steps: 80
  scenarios_per_step: 1
  group_size: 4
  max_new_tokens: 384
  learning_rate: 1.0e-5
  lora: {rank: 16, alpha: 32}
  trl: {activation_checkpointing: true}
compute: {token_budget: 4096}
# The held-out scenarios are whole episodes already.
evaluate: {episodes: 0, unconstrained: 30}
