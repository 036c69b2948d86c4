"""What to change when training goes wrong, for alarms and verdicts alike.

A remedy names only settings that the run's method and task can honour.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from drillyard.core.recipe import Recipe
from drillyard.core.recipe.tasks import TaskKey
from drillyard.core.recipe.training import ALL_WEIGHTS_RATES, TrainSettings

#: Adam and Muon move each weight by about the rate, and beyond this that is the weight's own size.
RUINOUS_RATE = 0.05
#: A rate of so many times the default is suspect.
HIGH_RATE_FACTOR = 10
RATE, WARM_START_RATE = "learning_rate", "warm_start_learning_rate"
#: Below this entropy, a model gives the same answer nearly every time that it is asked.
LOW_ENTROPY = 0.1

_MOST_TOKENS = 32_768
_WARM_START_STEPS = 60


@dataclass(frozen=True)
class Remedy:
    """One thing to do next."""

    sentence: str
    #: What to run the recipe with. With None, running it again would not help yet.
    settings: Mapping[str, object] | None = field(default_factory=dict)
    #: The options of `show` that list the episodes to read, in place of another run.
    reading: str = ""

    @property
    def assignments(self) -> list[str]:
        settings = self.settings or {}
        return [f"{key}={_spelt(value)}" for key, value in settings.items()]


@dataclass(frozen=True)
class Remedies:
    """The remedies that suit one task of a run."""

    recipe: Recipe
    task: TaskKey
    method: str
    has_expert: bool

    @property
    def train(self) -> TrainSettings:
        return self.own.train

    @property
    def own(self) -> Recipe:
        return self.recipe.for_task(self.task) if self.task else self.recipe

    @property
    def samples(self) -> bool:
        """Whether training samples groups of answers, and so has to explore."""
        return self.method == "grpo" and bool(self.train.steps)

    @property
    def has_warm_start(self) -> bool:
        return bool(self.train.warm_start_steps or self.train.warm_start_file)

    def key(self, name: str) -> str:
        """The key of a setting that each task has for itself."""
        return f"tasks.{self.task}.{name}" if self.task else name

    def rate(self, name: str = RATE) -> float:
        return float(getattr(self.train, name))

    def default_rate(self, name: str = RATE) -> float:
        if self.train.lora is None:
            return ALL_WEIGHTS_RATES[name]
        return float(getattr(TrainSettings(), name))

    def is_ruinous(self, name: str = RATE) -> bool:
        takes_sgd = name == RATE and self.train.trl.optim == "sgd"
        return self.rate(name) > RUINOUS_RATE and not takes_sgd

    def is_high(self, name: str = RATE) -> bool:
        return self.rate(name) >= 0.99 * HIGH_RATE_FACTOR * self.default_rate(name)

    def lower_rate(self, name: str = RATE) -> Remedy:
        default = self.default_rate(name)
        if self.is_high(name):
            return Remedy(
                f"Lower the rate to its default, {default:g}.", {f"train.{name}": default}
            )
        return Remedy("Lower the learning rate.", {f"train.{name}": self.rate(name) / 3})

    def longer_answers(self) -> Remedy:
        tokens = min(_MOST_TOKENS, max(32, 4 * self.train.max_new_tokens))
        sentence = "Give the answers more room."
        if self.own.env.id == "agent":
            sentence += " Raise `max_tokens` in the agent's requests too, if they have one."
        return Remedy(sentence, {self.key("train.max_new_tokens"): tokens})

    def longer_training(self) -> Remedy:
        train = self.train
        if not train.steps:
            steps = max(_WARM_START_STEPS, 3 * train.warm_start_steps)
            return Remedy("Give the warm start more steps.", {"train.warm_start_steps": steps})
        settings: dict[str, object] = {"train.steps": max(20, 3 * train.steps)}
        if train.trl.num_train_epochs:
            settings = {"train.trl.num_train_epochs": 3 * train.trl.num_train_epochs}
        if self.rate() < self.default_rate():
            settings[f"train.{RATE}"] = self.default_rate()
            return Remedy("Train for longer, and at the default rate.", settings)
        return Remedy("Train for longer.", settings)

    def from_the_expert(self) -> Remedy | None:
        """A warm start from the expert, or a longer one, if the task can have one."""
        if not self.has_expert or self.train.warm_start_file or self.train.continue_from:
            return None
        steps = max(_WARM_START_STEPS, 3 * self.train.warm_start_steps)
        settings = {"train.warm_start_steps": steps, self.key("train.warm_start_from"): "expert"}
        return Remedy("Let it imitate the expert before it learns from the reward.", settings)

    def required_calls(self) -> Remedy | None:
        """For a model that calls no tool, if its task lets it do without."""
        if self.own.env.options.get("require_calls") is not False:
            return None
        return Remedy("Make it begin with a call.", {self.key("env.options.require_calls"): True})

    def more_exploring(self) -> Remedy:
        """For a model that has settled on one way to play."""
        if not self.samples:
            longer = self.longer_training()
            where = "the examples and the prompts" if self.train.warm_start_file else "the prompts"
            sentence = f"Check that {where} show what decides the answer. {longer.sentence}"
            return Remedy(sentence, longer.settings)
        temperature = self.train.trl.temperature
        if temperature < 1:
            return Remedy("Sample at a higher temperature.", {"train.trl.temperature": 1.0})
        settings = {"train.entropy_bonus": max(0.05, 3 * self.train.entropy_bonus)}
        return self.from_the_expert() or Remedy("Keep it exploring for longer.", settings)

    def unflatten(self, entropy: float | None) -> Remedy:
        """For groups whose rollouts all earn the same."""
        if not self.samples:
            return Remedy("Make the reward depend on the answer, or give partial credit.")
        if entropy is not None and entropy < LOW_ENTROPY:
            return self.more_exploring()
        return self.from_the_expert() or Remedy(
            "Give partial credit in the reward, or sample more rollouts until some succeed.",
            {"train.group_size": min(1024, 4 * self.train.group_size)},
        )

    def more_scenarios(self) -> Remedy:
        """For a gain that does not carry over to scenarios that were not trained on."""
        drawn = self.own.scenarios.train
        settings = {self.key("scenarios.train"): min(1_000_000, 4 * drawn)} if drawn else {}
        return Remedy("Train on more scenarios, and on more varied ones.", settings)


def _spelt(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.2g}" if isinstance(value, float) else str(value)
