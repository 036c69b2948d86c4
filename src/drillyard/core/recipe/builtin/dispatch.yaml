# Whole delivery shifts with all six tools, on one L40S.
name: dispatch
env:
  id: dispatch
  max_turns: 20
model: {base: Qwen/Qwen3-1.7B}
scenarios: {train: 2400, heldout: 300, horizon: null}
train:
  steps: 300
  max_new_tokens: 384
  learning_rate: 1.0e-4
  trl: {activation_checkpointing: true}
promote: {regression: {label: values}}
