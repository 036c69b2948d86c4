# Courier dispatch on two CPU cores, in minutes: the first two turns of easy shifts, each sending one courier.
name: dispatch-quick
env:
  id: dispatch
  difficulty: [easy]
  options: {tools: [assign], max_calls: 1, history: false, brief: true, values: true, layouts: true}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
scenarios: {train: 512, heldout: 100, start: beginning, horizon: 2}
train:
  steps: 56
  scenarios_per_step: 4
  max_new_tokens: 48
  validate_every: 0
  lora: {rank: 32, alpha: 64}
  trl: {warmup_steps: 5, lr_scheduler_type: warmup_stable_decay}
evaluate: {episodes: 6, only_needed: true}
promote: {regression: {label: values}}
