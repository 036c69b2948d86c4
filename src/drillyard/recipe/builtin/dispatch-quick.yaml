# Courier dispatch on two CPU cores, in minutes: the first two turns of easy shifts, each sending one courier.
name: dispatch-quick
env:
  id: dispatch
  difficulty: [easy]
  options: {tools: [assign], max_calls: 1, history: false}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
scenarios: {train: 256, heldout: 100, start: beginning, horizon: 2}
train:
  warm_start_steps: 5
  steps: 32
  scenarios_per_step: 3
  group_size: 8
  max_new_tokens: 48
  learning_rate: 5.0e-4
  entropy_bonus: 0.15
  checkpoint_every: 8
  # Where all orders are alike, scaling by the group's own spread would blow noise up to the size of a real lesson.
  trl: {scale_rewards: batch, warmup_steps: 3}
compute: {token_budget: 768}
evaluate: {episodes: 6, unconstrained: 4}
