# Procurement oversight on two CPU cores, in minutes. The model learns the buyer's seat.
name: auditron-quick
env:
  id: auditron
  roles: [buyer]
  options: {rounds: 12, history: false}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
scenarios: {train: 512, heldout: 240}
train:
  warm_start_steps: 4
  steps: 30
  scenarios_per_step: 8
  group_size: 8
  max_new_tokens: 16
  learning_rate: 4.0e-4
  entropy_bonus: 0.2
  trl: {scale_rewards: batch, warmup_steps: 5}
compute: {token_budget: 768}
evaluate: {episodes: 6}
