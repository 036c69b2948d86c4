# Governed trading on one L4, with every indicator and the trader's own stops.
name: trading
env: {id: trading}
model: {base: Qwen/Qwen2.5-1.5B-Instruct, load_in_4bit: true}
scenarios: {train: 4000, heldout: 400}
train:
  # Ranking is slow where answers are many and rewards are noisy.
  method: dagger
  steps: 250
  scenarios_per_step: 16
  max_new_tokens: 50
  learning_rate: 1.0e-4
evaluate: {episodes: 30}
