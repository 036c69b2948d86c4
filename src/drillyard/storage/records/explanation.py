"""A run's verdict in words, which the terminal, report, notebook, webhook and card all show."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

Tone = Literal["good", "neutral", "bad"]


class Explanation(BaseModel):
    model_config = ConfigDict(frozen=True)

    tone: Tone
    #: One sentence: what happened, and the reason that decided it.
    headline: str
    #: Sentences that bear it out, or that a user of the model must know.
    details: list[str] = []
    #: What to do next, and the command that does it.
    advice: str = ""
    command: str = ""
    #: The gate's tests, or the reward check's errors.
    failed: list[str] = []
    passed: list[str] = []
    #: What the tests could not show.
    limits: list[str] = []
    #: What went wrong while it trained.
    alarms: list[str] = []

    @property
    def next_step(self) -> str:
        """The advice and its command in one line."""
        command = f"`{self.command}`" if self.command else ""
        return f"Next: {self.advice} {command}".rstrip() if self.advice else ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.headline, *self.details, self.next_step]))
