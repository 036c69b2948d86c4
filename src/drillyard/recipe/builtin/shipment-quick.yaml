# Shipment recovery on two CPU cores, in minutes: the first round of easy episodes, with one reroute or none.
name: shipment-quick
env:
  id: shipment
  difficulty: [easy]
  options: {tools: [reroute_shipment, end_turn], max_calls: 1, history: false, mild: true, layouts: true}
model: {base: HuggingFaceTB/SmolLM2-135M-Instruct}
scenarios: {train: 768, heldout: 120, start: beginning}
train:
  steps: 56
  scenarios_per_step: 6
  max_new_tokens: 64
  # The grammar supplies a shipment's open route. Without it, the model must learn to find that in the prompt.
  form_weight: 0.3
  validate_every: 0
  lora: {rank: 32, alpha: 64}
  trl: {warmup_steps: 5, lr_scheduler_type: warmup_stable_decay}
evaluate: {episodes: 6, only_needed: true}
promote: {regression: {label: mild}}
