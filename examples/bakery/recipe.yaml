# The model learns from profit alone, and ends up better than the shop's rule of thumb.
name: bakery
env: {id: bakery.py:Bakery}
scenarios: {train: 1024, heldout: 200}
check:
  waive: {answer-in-prompt: "The shop's rule is to copy last week's figure. The model is meant to beat it."}
train:
  steps: 60
  max_new_tokens: 12
  trl: {warmup_steps: 5}
evaluate: {episodes: 0, only_needed: true}
