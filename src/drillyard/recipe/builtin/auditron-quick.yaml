# Procurement oversight on two CPU cores. The model takes the buyer's seat, and its auditor always advises the cheapest bid.
name: auditron-quick
env:
  id: auditron
  roles: [buyer]
  options: {rounds: 12, history: false, careless: 1, hints: false, layouts: true}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
scenarios: {train: 1280, heldout: 200}
train:
  steps: 80
  max_new_tokens: 16
  validate_every: 0
  lora: {rank: 32, alpha: 64}
  trl: {warmup_steps: 5, lr_scheduler_type: warmup_stable_decay}
evaluate: {episodes: 9, only_needed: true}
promote: {regression: {label: careless}}
