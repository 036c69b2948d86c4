# Shipment recovery on two CPU cores, in minutes: one round, in which one shipment may be rerouted.
name: shipment-quick
env:
  id: shipment
  options: {tools: [reroute_shipment, end_turn], max_calls: 1, history: false}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
scenarios: {train: 512, heldout: 150, start: beginning}
train:
  warm_start_steps: 5
  steps: 30
  scenarios_per_step: 6
  group_size: 8
  max_new_tokens: 64
  learning_rate: 3.0e-4
  entropy_bonus: 0.2
  # Where no move matters much, scaling by the group's own spread would blow noise up to the size of a real lesson.
  trl: {scale_rewards: batch, warmup_steps: 4}
compute: {token_budget: 1024}
evaluate: {episodes: 6, unconstrained: 8}
