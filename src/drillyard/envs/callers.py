"""Episodes that run by themselves, and wait for each answer as a server's clients do."""

from abc import abstractmethod

from drillyard.envs.protocol import Environment, Episode
from drillyard.envs.task import Answer


class Caller(Episode):
    @abstractmethod
    def send(self, answer: Answer) -> None:
        """Passes on the answer that `act` is about to take. A second call does nothing."""

    @abstractmethod
    def is_ready(self, seconds: float = 0) -> bool:
        """Whether it has asked again or ended. It waits for that for so long."""


class CallerEnv(Environment):
    """An environment whose episodes are callers."""

    blocking = True
    #: A round waits for all episodes, so that its batch is the same in every run.
    in_lockstep = True
    #: Whether each episode is a process of its own.
    starts_processes = False
