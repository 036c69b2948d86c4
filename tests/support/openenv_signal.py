"""The signal task on OpenEnv's own classes. Arguments of `reset` make it misbehave."""

from random import Random
from threading import Event
from typing import Literal

from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

Digit = Literal[1, 2, 3]
#: A step that hangs waits for this.
RELEASED = Event()


class Say(Action):
    n: Digit


class Shown(Observation):
    text: str


class Typed(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, fault=None, rounds=1):
        self.digit, self.fault, self.left = Random(seed).choice([1, 2, 3]), fault, rounds
        return Shown(text=str(self.digit) * 8, metadata={"secret": self.digit})

    def step(self, action, timeout_s=None):
        if self.fault == "hang":
            RELEASED.wait(600)
        if self.fault == "raise":
            raise RuntimeError("no such move")
        self.left -= 1
        return Shown(text=str(self.digit) * 8, reward=float(action.n == self.digit), done=not self.left)

    @property
    def state(self):
        return State()


class Tools(MCPEnvironment, Typed):
    def __init__(self):
        tools = FastMCP("signal")

        @tools.tool
        def say(n: Digit) -> str:
            """Say it."""
            self.last = Typed.step(self, Say(n=n))
            return f"You said {n}."

        super().__init__(tools)

    async def step_async(self, action, timeout_s=None):
        self.last = None
        observation = await super().step_async(action, timeout_s)
        if self.last:
            observation.reward, observation.done = self.last.reward, self.last.done
        return observation

    def _step_impl(self, action, timeout_s=None):
        raise ValueError("Call a tool.")


def signal_app(kind="typed", sessions=64):
    classes = (Typed, Say, Shown) if kind == "typed" else (Tools, CallToolAction, CallToolObservation)
    return create_app(*classes, max_concurrent_envs=sessions)
