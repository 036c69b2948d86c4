# Whole busy shifts with all six tools, on two CPU cores.
name: dispatch-cpu
env:
  id: dispatch
  difficulty: [hard]
  options: {max_calls: 1, history: false, brief: true}
  max_turns: 24
scenarios: {train: 1024, heldout: 100, horizon: null}
train:
  steps: 280
  scenarios_per_step: 2
  max_new_tokens: 48
  validate_every: 0
promote: {confirm_scenarios: 100}
