name: lake
env: {id: "lake.py:Lake"}
model: {base: Qwen/Qwen2.5-0.5B-Instruct}
scenarios: {start: beginning, horizon: null}
train: {warm_start_steps: 20, warm_start_from: expert, steps: 100, max_new_tokens: 16, learning_rate: 1.0e-4}
