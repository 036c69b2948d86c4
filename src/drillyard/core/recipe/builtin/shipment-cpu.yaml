# Whole easy recoveries with all six tools, on two CPU cores.
name: shipment-cpu
env:
  id: shipment
  difficulty: [easy]
  options: {max_calls: 2, history: false}
scenarios: {heldout: 100, horizon: null}
train:
  steps: 200
  scenarios_per_step: 2
  max_new_tokens: 96
  validate_every: 0
promote: {confirm_scenarios: 100}
