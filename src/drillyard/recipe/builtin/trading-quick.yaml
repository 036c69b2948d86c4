# Governed trading on two CPU cores. With these settings the model does not learn the task.
name: trading-quick
env:
  id: trading
  options: {hours: 24, technicals: false}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
# With a position open, a wrong order loses more than a right one gains, and a small model settles for holding.
scenarios: {train: 1024, heldout: 150, start: beginning}
train:
  steps: 110
  scenarios_per_step: 10
  group_size: 6
  max_new_tokens: 32
  learning_rate: 3.0e-4
  entropy_bonus: 0.2
  # In a market without a trend, scaling by the group's own spread would blow noise up to the size of a real lesson.
  trl: {scale_rewards: batch, warmup_steps: 5}
compute: {token_budget: 768}
evaluate: {episodes: 6}
