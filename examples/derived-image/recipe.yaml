name: lake
env: {id: "lake.py:Lake"}
scenarios: {start: beginning, horizon: null, heldout: 100}
evaluate: {episodes: 0, unconstrained: 4}
train:
  warm_start_steps: 30
  warm_start_from: expert
  warm_start_learning_rate: 5.0e-4
  method: grpo
  steps: 5
  scenarios_per_step: 4
  max_new_tokens: 16
  learning_rate: 5.0e-5
