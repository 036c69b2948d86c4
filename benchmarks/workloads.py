"""What is timed: a recipe, and the weights that both contenders start from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Self

from drillyard.core.recipe import Recipe, load_recipe
from drillyard.engine.models.base import base_folder, pin_base
from drillyard.envs import Environment, Scenario, Span, Turn
from drillyard.envs.catalogue import make_environment
from drillyard.envs.splits import draw_scenarios
from drillyard.envs.tools import Call, calls_text

NAMES = ("decisions", "episodes", "free", "worst", "windowed", "hybrid")
TOOL_TURNS = 3
#: Shorter than the prompts, so that it hides something.
WINDOW = 64
_KEPT_IN_HYBRID = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"),
)
_HYBRID = {
    "num_hidden_layers": 24,
    **{"linear_num_key_heads": 9, "linear_num_value_heads": 9, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]},
}
_TASKS = Path(__file__).with_name("tasks.py")
_DECISIONS = (
    "env={id: logiflow, options: {sight: 1, layouts: false, traffic: false}}",
    "train={warm_start_steps: 8, steps: 40, validate_every: 0, trl: {scale_rewards: batch, warmup_steps: 5}}",
    "train.warm_start_learning_rate=1e-3",
    "compute.token_budget=1024",
)
# No grammar, since stock TRL has none. The entropy term makes Drillyard train on flat groups too, and the rate is too
# small to move the policy, so every step does the same kind of work.
_EQUAL_TERMS = ("decoding.grammar=false", "train.entropy_bonus=0.01", "train.learning_rate=1e-9")


@dataclass(frozen=True)
class Workload:
    name: str
    folder: Path
    overrides: Sequence[str] = ()

    @property
    def adapter(self) -> Path:
        return self.folder / "adapter"

    def but(self, *overrides: str) -> Self:
        return replace(self, overrides=[*self.overrides, *overrides])

    def shortened(self, rollouts: int) -> Self:
        """For the step that warms a process up, and for trying settings."""
        return self.but("train.scenarios_per_step=1", f"train.group_size={rollouts}")

    def recipe(self) -> Recipe:
        options = {"path": str(self.folder / "rows.jsonl"), "system_prompt": "Look at three shelves, then say Done."}
        own = {
            "decisions": [],
            "windowed": [],
            # Random weights learn no form in a warm start, so every answer runs to this limit.
            "hybrid": ["train.warm_start_steps=0"],
            "free": [
                f"env={json.dumps({'id': f'{_TASKS}:Letters'})}",
                "train.scenarios_per_step=2",
                "train.warm_start_steps=0",
                "train.max_new_tokens=32",
            ],
            "episodes": [
                f"env={json.dumps({'id': f'{_TASKS}:Warehouse', 'max_turns': TOOL_TURNS + 1, 'options': options})}",
                "train.scenarios_per_step=2",
                "train.warm_start_steps=16",
                "train.max_new_tokens=40",
            ],
            "worst": [
                f"env={json.dumps({'id': f'{_TASKS}:Stories'})}",
                "train.scenarios_per_step=4",
                "train.group_size=4",
                "train.warm_start_steps=0",
                "train.max_new_tokens=128",
            ],
        }[self.name]
        base = [f"model.base={self.folder / 'base'}"] if (self.folder / "base").exists() else []
        return load_recipe("logiflow-quick", [*_DECISIONS, *_EQUAL_TERMS, *own, *self.overrides, *base])

    def task(self, count: int = 160) -> tuple[Environment, list[Scenario]]:
        env = make_environment(self.recipe().env)
        return env, draw_scenarios(env, "train", count, env.difficulties, Span(mid_episode=True, horizon=1), 0)

    def base(self) -> Path:
        return base_folder(pin_base(self.recipe().model))

    def prepare(self) -> None:
        from in_place import warm_start

        from drillyard.train.inputs import LearnerSettings
        from drillyard.train.learner import Learner

        self.folder.mkdir(parents=True, exist_ok=True)
        if self.name == "episodes":
            rows = [{"prompt": "Find the goods.", "seed": seed} for seed in range(400)]
            (self.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            self._give_the_base_a_tool_template()
        if self.name == "windowed":
            self._give_the_base_a_window()
        if self.name == "hybrid":
            self._make_the_base_a_hybrid()
        recipe, (env, scenarios) = self.recipe(), self.task()
        with Learner(LearnerSettings.of(recipe), self.base()) as learner:
            teacher = env.scripts().legal or _look_at_random
            warm_start(learner, recipe, env, scenarios, teacher, recipe.train.warm_start_steps)
            learner.save(self.adapter)

    def _give_the_base_a_tool_template(self) -> None:
        """Stock TRL runs tools only through the chat template, and SmolLM2's has none. Qwen2.5's has its tokens."""
        from trl.chat_template_utils import qwen2_5_chat_template

        self._replace_in_base("chat_template.jinja", qwen2_5_chat_template)

    def _give_the_base_a_window(self) -> None:
        """Mistral is Llama with a sliding window, so it takes the same weights."""
        config = json.loads((self.base() / "config.json").read_bytes())
        config |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": WINDOW}
        self._replace_in_base("config.json", json.dumps(config))

    def _make_the_base_a_hybrid(self) -> None:
        """Qwen3.5's layers, three of four recurrent, with the base's tokenizer and about as many weights."""
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        original = AutoConfig.from_pretrained(self.base())
        tokenizer = AutoTokenizer.from_pretrained(self.base())
        kept = {name: getattr(original, name) for name in _KEPT_IN_HYBRID}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **kept, **_HYBRID))
        model.to(torch.bfloat16).save_pretrained(self.folder / "base")
        tokenizer.save_pretrained(self.folder / "base")

    def _replace_in_base(self, name: str, text: str) -> None:
        original, copy = self.base(), self.folder / "base"
        copy.mkdir()
        for file in original.iterdir():
            if file.name != name:
                (copy / file.name).symlink_to(file.resolve())
        (copy / name).write_text(text)


def _look_at_random(turn: Turn, rng: Random) -> str:
    return calls_text([Call("look", {"shelf": rng.randint(1, 9)})]) if turn.index < TOOL_TURNS else "Done."
