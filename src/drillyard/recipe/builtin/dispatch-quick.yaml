# Courier dispatch on two CPU cores, in minutes: episodes of two turns, each sending one courier to one order.
name: dispatch-quick
env:
  id: dispatch
  difficulty: [easy, medium]
  options: {tools: [assign], max_calls: 1, history: false}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
scenarios: {train: 512, heldout: 140, horizon: 2}
train:
  warm_start_steps: 5
  steps: 30
  scenarios_per_step: 4
  group_size: 8
  max_new_tokens: 48
  learning_rate: 3.0e-4
  entropy_bonus: 0.2
  # Where all orders are alike, scaling by the group's own spread would blow noise up to the size of a real lesson.
  trl: {scale_rewards: batch, warmup_steps: 4}
compute: {token_budget: 1024}
evaluate: {episodes: 6, unconstrained: 8}
