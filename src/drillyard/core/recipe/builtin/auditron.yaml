# Procurement oversight on one H100. One model learns all three roles, on four rounds at a time.
name: auditron
env: {id: auditron}
model: {base: Qwen/Qwen2.5-7B-Instruct}
scenarios: {train: 2400, heldout: 450, horizon: 4}
train:
  steps: 300
  max_new_tokens: 48
  learning_rate: 5.0e-5
evaluate: {episodes: 45}
promote: {regression: {label: careless}}
