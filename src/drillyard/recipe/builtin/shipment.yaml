# Whole recoveries with all six tools, training all weights in one pass over the scenarios. Sized for a large GPU.
# To sample with vLLM, set train.vllm to {} (on the same GPU) or to {url: ...} (a server).
name: shipment
env:
  id: shipment
  options: {reasons: true}
  max_turns: 28
model: {base: Qwen/Qwen3-1.7B}
scenarios: {train: 512, heldout: 300, start: beginning, horizon: null}
train:
  steps: 32
  scenarios_per_step: 16
  group_size: 2
  max_new_tokens: 512
  learning_rate: 5.0e-6
  lora: null
  trl: {activation_checkpointing: true}
compute: {token_budget: 8192}
# The held-out scenarios are whole episodes already.
evaluate: {episodes: 0, unconstrained: 30}
