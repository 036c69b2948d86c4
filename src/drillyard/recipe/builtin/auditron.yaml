# Procurement oversight on one GPU. One model learns all three roles, and plays every seat of each training round.
name: auditron
env:
  id: auditron
  others: model
  options: {reasons: true}
model: {base: Qwen/Qwen2.5-7B-Instruct, load_in_4bit: true}
scenarios: {train: 512, heldout: 450}
decoding: {reasoning_tokens: 128}
train:
  steps: 500
  scenarios_per_step: 1
  group_size: 4
  max_new_tokens: 128
  learning_rate: 5.0e-5
  checkpoint_every: 100
  validate_every: 40
  lora: {rank: 16, alpha: 32}
  trl: {optim: adamw_8bit, temperature: 0.8, warmup_steps: 50}
compute: {token_budget: 4096}
evaluate: {episodes: 45, unconstrained: 100}
