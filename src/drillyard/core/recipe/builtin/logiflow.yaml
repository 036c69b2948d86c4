# Freight routing on one L4, with a view two hops ahead.
name: logiflow
env: {id: logiflow}
model: {base: Qwen/Qwen2.5-0.5B-Instruct}
scenarios: {train: 12800, heldout: 400}
train:
  steps: 400
  scenarios_per_step: 16
  max_new_tokens: 16
  learning_rate: 2.0e-4
evaluate: {episodes: 30}
