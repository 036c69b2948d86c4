# Sokoban from the reward alone, on a CPU. A search finds the moves that the model is taught.
name: sokoban
env: {id: sokoban.py:Sokoban}
scenarios: {train: 6000}
train:
  steps: 600
  scenarios_per_step: 3
  max_new_tokens: 8
  validate_every: 0
evaluate: {episodes: 0}
promote: {confirm_scenarios: 100}
