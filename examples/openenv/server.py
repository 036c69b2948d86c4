"""A thermostat, built from OpenEnv's own classes: with typed actions under /typed, and with MCP tools under /tools.

python server.py [PORT]
"""

import sys
from random import Random
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

STEPS, SESSIONS = 2, 64
Direction = Literal["up", "down"]


class Room:
    def __init__(self, seed):
        rng = Random(seed)
        self.name, self.target, self.steps = f"Room {rng.randrange(1000)}", rng.randint(15, 25), 0
        self.degrees = self.target + rng.choice([-1, 1]) * rng.randint(STEPS, 9)

    def turn(self, direction):
        """The reward: 1 for a step towards the target, and 0 for one away."""
        gap = abs(self.degrees - self.target)
        self.degrees += 1 if direction == "up" else -1
        self.steps += 1
        return float(abs(self.degrees - self.target) < gap)

    def __str__(self):
        return f"{self.name} is at {self.degrees} degrees, and should be at {self.target}."


class Dial(Action):
    direction: Direction


class Reading(Observation):
    text: str


class Thermostat(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        self.room = Room(seed)
        return Reading(text=str(self.room))

    def step(self, action, timeout_s=None, **kwargs):
        reward = self.room.turn(action.direction)
        return Reading(text=str(self.room), reward=reward, done=self.room.steps >= STEPS)

    @property
    def state(self):
        return State()

    def get_metadata(self):
        # A version of its own lets Drillyard reuse results. Raise it with each change.
        return super().get_metadata().model_copy(update={"version": "1.1"})


class ToolThermostat(MCPEnvironment, Thermostat):
    def __init__(self):
        tools = FastMCP("thermostat")

        @tools.tool
        def turn_dial(direction: Direction) -> str:
            """Change the temperature by one degree."""
            self.reward = self.room.turn(direction)
            return str(self.room)

        super().__init__(tools)

    async def step_async(self, action, timeout_s=None, **kwargs):
        self.reward = None
        observation = await super().step_async(action, timeout_s, **kwargs)
        if self.reward is not None:
            observation.reward, observation.done = self.reward, self.room.steps >= STEPS
        return observation

    def _step_impl(self, action, timeout_s=None, **kwargs):
        raise ValueError("Call a tool.")


app = FastAPI()
app.mount("/typed", create_app(Thermostat, Dial, Reading, max_concurrent_envs=SESSIONS))
app.mount("/tools", create_app(ToolThermostat, CallToolAction, CallToolObservation, max_concurrent_envs=SESSIONS))

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8000, log_level="warning")
