# Whole auctions of four rounds on two CPU cores. One model learns to be a supplier, the auditor and the buyer.
name: auditron-cpu
env:
  id: auditron
  options: {rounds: 4, history: false}
scenarios: {train: 1024, heldout: 210, horizon: null}
train:
  steps: 280
  scenarios_per_step: 3
  max_new_tokens: 48
  validate_every: 0
promote: {confirm_scenarios: 100}
