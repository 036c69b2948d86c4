# Governed trading on one GPU, with every indicator, the trader's own stops, and reasoning before each order.
name: trading
env: {id: trading}
model: {base: Qwen/Qwen2.5-1.5B-Instruct, load_in_4bit: true}
scenarios: {train: 500, heldout: 400}
decoding: {reasoning_tokens: 150}
train:
  steps: 250
  scenarios_per_step: 2
  group_size: 4
  max_new_tokens: 50
  learning_rate: 5.0e-5
  checkpoint_every: 50
  lora: {rank: 16, alpha: 16}
compute: {token_budget: 4096}
evaluate: {episodes: 30, unconstrained: 100}
