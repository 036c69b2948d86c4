name: frozen-lake
env:
  id: arena_task.py:Arena
  max_turns: 16
  options:
    game: FrozenLake-v0-hardcore-train
    moves: ["[up]", "[down]", "[left]", "[right]"]
train: {warm_start_steps: 10, steps: 60, max_new_tokens: 8}
