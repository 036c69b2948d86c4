# Freight routing on one GPU, with a view two hops ahead and a stated reason for each move.
name: logiflow
env:
  id: logiflow
  options: {reasoning: true}
model: {base: Qwen/Qwen2.5-0.5B-Instruct}
scenarios: {train: 512, heldout: 400}
train:
  steps: 140
  scenarios_per_step: 2
  group_size: 4
  max_new_tokens: 128
  learning_rate: 1.0e-5
  lora: {rank: 16, alpha: 32}
compute: {token_budget: 4096}
evaluate: {episodes: 30, unconstrained: 100}
