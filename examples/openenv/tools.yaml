# Start the server first: python server.py
name: thermostat-tools
env:
  id: openenv
  max_turns: 4
  options:
    url: http://127.0.0.1:8000/tools
    connections: 64
    system_prompt: Bring the room to its target.
    require_calls: true
    max_calls: 1
train: {steps: 60, max_new_tokens: 64, entropy_bonus: 0.02}
