# Whole recoveries with all six tools, on one H100. All weights are trained.
name: shipment
env:
  id: shipment
  max_turns: 28
model: {base: Qwen/Qwen3-1.7B}
scenarios: {train: 2400, heldout: 300, horizon: null}
train:
  steps: 300
  max_new_tokens: 384
  learning_rate: 5.0e-6
  lora: null
  trl: {activation_checkpointing: true}
