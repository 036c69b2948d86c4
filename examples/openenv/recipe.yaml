# Start the server first: python server.py
name: thermostat
env:
  id: openenv
  max_turns: 4
  options:
    url: http://127.0.0.1:8000/typed
    connections: 64
    system_prompt: Bring the room to its target.
train: {steps: 60, max_new_tokens: 24, entropy_bonus: 0.02}
