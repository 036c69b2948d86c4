"""Runs of a tiny model with one seeded fault each, and healthy ones. Each function returns its last run's reply."""

import json
import shutil
from random import Random
from textwrap import dedent

import yaml

from tests.support import vault_env
from tests.support.project import GRPO, LEARNS

STATES = {"clean": "keep", "torn": "mend", "wet": "bin"}
COLOURS = ("red", "green", "blue")
FROM_THE_EXPERT = ("train.warm_start_steps=60", "train.warm_start_from=expert", "train.warm_start_learning_rate=0.01")
FILES = {
    "rewards.py": """
        def right(completions, label, **_):
            return [float(text.strip('"') == wanted) for text, wanted in zip(completions, label)]

        def all_right(completions, code, **_):
            return [float(text == '{"a": %d, "b": %d, "c": %d}' % tuple(own)) for text, own in zip(completions, code)]
    """,
    "desk.py": '''
        from typing import Literal

        class Desk:
            def reset(self, state, **_):
                self._state, self._fate, self.done = state, None, False

            def look(self) -> str:
                """Looks."""
                return self._state * 4

            def do(self, fate: Literal["keep", "mend", "bin"]) -> str:
                """Decides."""
                self._fate, self.done = fate, True
                return "Noted."

            def get_reward(self):
                return float(self._fate == {"clean": "keep", "torn": "mend", "wet": "bin"}[self._state])
    ''',
    "agent.py": """
        import json, urllib.request

        FATE = {"type": "object", "properties": {"fate": {"enum": ["keep", "mend", "bin"]}}, "required": ["fate"]}
        SCHEMAS = {"look": {"type": "object", "properties": {}}, "do": FATE}
        TOOLS = [
            {"type": "function", "function": {"name": name, "parameters": {**schema, "additionalProperties": False}}}
            for name, schema in SCHEMAS.items()
        ]

        def solve(row, llm):
            messages = [{"role": "system", "content": "Sort books."}, {"role": "user", "content": row["prompt"]}]
            for _ in range(2):
                body = {"messages": messages, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
                headers = {"Authorization": f"Bearer {llm.api_key}", "Content-Type": "application/json"}
                request = urllib.request.Request(f"{llm.base_url}/chat/completions", json.dumps(body).encode(), headers)
                reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
                for call in reply.get("tool_calls") or ():
                    if call["function"]["name"] == "do":
                        return float(json.loads(call["function"]["arguments"])["fate"] == row["label"])
                    messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": row["state"] * 4}]
            return 0.0
    """,
}


def write(project, rows=None, **sections):
    """Gives the project these rows, and replaces these sections of its recipe."""
    for name, text in FILES.items():
        (project.folder / name).write_text(dedent(text))
    if rows:
        (project.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = yaml.safe_load(project.recipe.read_text()) | {"evaluate": {"episodes": 0}} | sections
    project.recipe.write_text(yaml.safe_dump({key: value for key, value in settings.items() if value}))


def run(project, *overrides):
    reply = project.cli(*project.run_arguments(*overrides))
    assert reply.code == 0, reply.stderr
    return reply


def colours(count=600, *, shown=True):
    """Unless the colour is `shown`, nothing in the prompt tells it, and green is the commonest."""
    labels = Random(0).choices(COLOURS, [3, 4, 3], k=count)
    return [{"prompt": f"{number} {label * 4 * shown}", "label": label} for number, label in enumerate(labels)]


def labelling(**options):
    usual = {"path": "rows.jsonl", "reward": "rewards.py:right", "answer_schema": {"enum": list(COLOURS)}}
    return {"id": "dataset", "options": usual | options}


def books(project, *, looks, env=None):
    """A desk at which a book must be looked at. Its examples do so, or else they guess."""
    rng = Random(0)
    states = rng.choices(list(STATES), k=600)
    rows = [{"prompt": f"Book {number}", "state": state, "label": STATES[state]} for number, state in enumerate(states)]
    options = {"path": "rows.jsonl", "require_calls": True, "max_calls": 1, "system_prompt": "Sort books."}
    write(project, rows, env=env or {"id": "desk.py:Desk", "max_turns": 3, "options": options})

    def call(name, **arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}

    examples = []
    for number, state in enumerate(states[:60], 1000):
        look = [call("look"), {"role": "tool", "content": state * 4}] if looks else []
        opening = [{"role": "system", "content": "Sort books."}, {"role": "user", "content": f"Book {number}"}]
        examples.append({"messages": [*opening, *look, call("do", fate=STATES[state])]})
    (project.folder / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    return ("train.max_new_tokens=64", "promote.grammar_only=true", "train.lora=null")


def imitating(project, steps):
    examples = f"train.warm_start_file={project.folder / 'examples.jsonl'}"
    return (examples, f"train.warm_start_steps={steps}", "train.warm_start_learning_rate=0.01", "train.steps=0")


def constant_answer(project):
    write(project, colours(shown=False), env=labelling())
    return run(project, "train.steps=12", "scenarios.train=256", "promote.grammar_only=true")


def skipping_the_tools(project):
    return run(project, *books(project, looks=False), *imitating(project, 20))


def cut_off_answers(project):
    return run(project, *GRPO, "train.max_new_tokens=3")


def flat_groups(project):
    """One answer in a thousand is paid, so nearly no group has one."""
    rng = Random(0)
    codes = [rng.choices(range(10), k=3) for _ in range(600)]
    digits = {name: {"enum": list(range(10))} for name in "abc"}
    schema = {"type": "object", "properties": digits, "required": list(digits), "additionalProperties": False}
    rows = [{"prompt": f"{number}: {code}", "code": code} for number, code in enumerate(codes)]
    write(project, rows, env=labelling(reward="rewards.py:all_right", answer_schema=schema))
    return run(project, *GRPO, "train.steps=6", "train.scenarios_per_step=4")


def rate_too_high(project):
    return run(project, *GRPO, "train.steps=16", "train.learning_rate=0.5")


def too_few_rows(project):
    write(project, colours(90), env=labelling())
    return run(project, "train.steps=8", "promote.grammar_only=true")


def lost_task(project):
    """The champion has learnt the digits, which the second recipe leaves out."""
    write(project, colours(), env=None, tasks={"digits": {"env": "task.py:Signal"}})
    assert run(project).json["promoted"]
    write(project, tasks={"colours": {"env": labelling()}})
    return run(project, "train.steps=12")


def worse_than_the_champion(project):
    assert run(project).json["promoted"]
    return run(project, "train.steps=1", "train.learning_rate=0.001")


def healthy_ranking(project):
    write(project, colours(), env=labelling())
    return run(project, "train.steps=16", "train.validate_every=4", "scenarios.validation=24")


def healthy_grpo(project):
    return run(project, *GRPO, *LEARNS)


def healthy_dagger(project):
    shutil.copy(vault_env.__file__, project.folder)
    write(project, env="vault_env.py:Vault")
    settings = ("train.lora=null", "train.max_new_tokens=96", "promote.grammar_only=true")
    return run(project, *settings, "train.method=dagger", "train.steps=60")


def healthy_imitation(project):
    return run(project, *books(project, looks=True), *imitating(project, 120))


# The same faults under other methods and tasks.


def skipping_agent(project):
    agent = {"id": "agent", "options": {"path": "rows.jsonl", "agent": "agent.py:solve"}}
    settings = ("train.steps=10", "train.scenarios_per_step=4", "check.turns=100", "train.form_weight=0")
    return run(project, *books(project, looks=False, env=agent), *settings)


def cut_off_ranking(project):
    return run(project, "train.max_new_tokens=4")


def cut_off_imitation(project):
    return run(project, *FROM_THE_EXPERT, "train.steps=0", "train.max_new_tokens=4", "promote.grammar_only=true")


def undone_warm_start(project):
    return run(project, *GRPO, *FROM_THE_EXPERT, "train.steps=10", "train.learning_rate=0.1")


def too_small_a_sample(project):
    return run(project, "scenarios.heldout=10")
