name: stockroom
env:
  id: stockroom.py:Stockroom
  max_turns: 2
  options:
    path: orders.jsonl
    system_prompt: You handle orders for a shop.
    # A small model seldom writes a call unaided. Without these two, an answer with no call ends the episode.
    require_calls: true
    max_calls: 1
scenarios: {train: 400, heldout: 110}
train: {steps: 60, max_new_tokens: 64, entropy_bonus: 0.02}
