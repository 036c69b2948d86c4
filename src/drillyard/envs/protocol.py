"""What an environment offers to the pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict

from drillyard.core.scenario import AGENT, Scenario

Message = Mapping[str, Any]
Schema = Mapping[str, Any]
Split = Literal["train", "validation", "heldout"]


@dataclass(frozen=True)
class Span:
    """The part of an episode that a scenario covers, and for which seat."""

    mid_episode: bool = False
    #: How many steps it lasts. With None, it runs to the end.
    horizon: int | None = None
    seat: str = AGENT


@dataclass(frozen=True)
class Tool:
    """A function that a model may call."""

    name: str
    description: str
    #: The JSON schema of its arguments.
    parameters: Schema


@dataclass(frozen=True, kw_only=True)
class Turn:
    """A request for one action."""

    messages: Sequence[Message]
    schema: Schema | None = None
    #: With tools, the action is a JSON list of calls, whatever format the model wrote them in.
    tools: Sequence[Tool] = ()
    seat: str = AGENT
    index: int = 0
    #: The facts of `messages` as data, for scripted policies.
    view: Any = None
    #: The start of the answer, which a model goes on from. The action is what follows it.
    prefill: str = ""
    #: The last message is a prompt given as text. If the model's chat template is on it already,
    #: it is used as it is.
    from_text: bool = False
    #: A plain reply may take the place of the calls that the schema asks for.
    may_reply: bool = False
    #: What such a reply must fit. Without it, a reply is plain text.
    reply_schema: Schema | None = None
    #: The most tokens of the answer with its thought, in place of the recipe's limit.
    max_tokens: int | None = None
    #: For an agent's turn, the chat request that the other fields were read from.
    request: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Verdict:
    """What an episode made of an action. The note says why an invalid one is invalid."""

    valid: bool
    note: str = ""
    #: The reward parts that this step brought, if the task can tell. `Outcome` gives the totals.
    rewards: Mapping[str, float] | None = field(default=None, compare=False, repr=False)
    #: What each of the action's calls gave. The report shows these even if no turn follows.
    results: Sequence[str] = field(default=(), compare=False, repr=False)


@dataclass(frozen=True)
class Outcome:
    """Named reward parts for each seat, summed over the episode. A part of None does not apply."""

    rewards: Mapping[str, Mapping[str, float | None]]
    metrics: Mapping[str, float] = field(default_factory=dict)


Script = Callable[[Turn, Random], str]


@dataclass(frozen=True, kw_only=True)
class Scripts:
    """An environment's scripted policies. Blind ones are handed turns without messages or view."""

    expert: Script | None = None
    legal: Script | None = None
    bad: Script | None = None
    #: Plays the seats that the policy does not.
    others: Script | None = None
    blind: Mapping[str, Script] = field(default_factory=dict)
    baselines: Mapping[str, Script] = field(default_factory=dict)


class Episode(ABC):
    """One play of one scenario."""

    @abstractmethod
    def turn(self) -> Turn | None:
        """The turn that waits for an action, or None when the episode is over."""

    @abstractmethod
    def act(self, text: str) -> Verdict:
        """Take any text as the action.

        An invalid one is penalised and the world moves on; nothing is played in its place.
        """

    @abstractmethod
    def outcome(self) -> Outcome:
        """The rewards and metrics of the episode, once it is over."""

    def note_reasoning(self, thought: str) -> None:  # noqa: B027 (most rewards ignore it)
        """Hears what a model thought, before `act` takes the action that followed."""

    def forfeit(self) -> bool:
        """End now, at a cost, because the player ran out of turns or context.

        By default it declines with False, and the remaining turns are answered with silence.
        """
        return False

    def fork(self) -> Self:
        """An independent copy. Without this method, branches replay the episode from its start."""
        raise NotImplementedError

    def render(self) -> str:
        """A picture of the state for a terminal."""
        return ""

    def close(self) -> None:  # noqa: B027 (most episodes hold nothing)
        """Release whatever the episode holds."""


class Environment(ABC):
    """Makes scenarios and starts episodes from them."""

    class Options(BaseModel):
        """The recipe's `env.options`."""

        model_config = ConfigDict(extra="forbid", frozen=True)

    difficulties: ClassVar[tuple[str, ...]] = ("default",)
    #: The role of each seat.
    seats: ClassVar[Mapping[str, str]] = {AGENT: AGENT}
    #: The same scenario and actions always give the same outcome, so scores may be reused.
    replayable: bool = True
    #: Changes whenever something outside the task's own files changes results, such as a server.
    version: str = ""
    #: Episodes wait on the network, so the loop advances them in threads.
    blocking: bool = False
    #: How many episodes may be open at once.
    capacity: int = 256
    #: Set from the recipe: a seat that has had this many turns forfeits.
    max_turns: int = 1000

    def __init__(self, options: Any = None) -> None:
        self.options: Any = self.Options() if options is None else options

    def episodes(self, difficulty: str, rng: Random) -> Iterator[str]:
        """Identities of episodes in random order; by default, endless seeds."""
        while True:
            yield str(rng.getrandbits(48))

    def split(self, episode: str) -> Split | None:
        """The fixed split of a named episode; by default a hash of its identity decides."""
        return None

    @abstractmethod
    def scenario(self, episode: str, difficulty: str, span: Span, rng: Random) -> Mapping[str, Any]:
        """The JSON payload of a scenario within that episode."""

    @abstractmethod
    def start(self, scenario: Scenario) -> Episode:
        """A new episode of the scenario."""

    def score(self, episodes: Sequence[Episode]) -> Sequence[Outcome]:
        """The outcomes of finished episodes. Override it to score them in one batch."""
        return [episode.outcome() for episode in episodes]

    def scripts(self) -> Scripts:
        return Scripts()

    def action_schema(self) -> Schema | None:
        """A schema that covers every turn's, for served requests that bring none."""
        return None
