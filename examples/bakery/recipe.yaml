# The model learns from profit alone, and ends up better than the shop's rule of thumb.
name: bakery
env: {id: bakery.py:Bakery}
scenarios: {train: 1440, heldout: 200}
check:
  waive: {answer-in-prompt: "The shop's rule is to copy last week's figure. The model is meant to beat it."}
train:
  steps: 72
  scenarios_per_step: 10
  max_new_tokens: 12
  lora: {rank: 32, alpha: 64}
  validate_every: 0
  trl: {warmup_steps: 5, lr_scheduler_type: warmup_stable_decay}
evaluate: {episodes: 0, only_needed: true}
