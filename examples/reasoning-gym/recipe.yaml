name: chain-sums
env:
  id: gym_task.py:Gym
  options:
    task: chain_sum
    config: {min_terms: 2, max_terms: 2, min_digits: 2, max_digits: 3}
train: {warm_start_steps: 20, warm_start_from: expert, steps: 60, max_new_tokens: 8, learning_rate: 1.0e-4}
