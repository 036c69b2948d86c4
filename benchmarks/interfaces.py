"""What each feature costs through each interface, on a small input and on ten times as much.

The model is tiny, so the figures show what Drillyard adds to a model's own work. They are processor seconds on one
thread, of a process with all its children, or of a server for the requests that it gets.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from math import nan
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import psutil
import yaml

import drillyard

sys.path.append(str(Path(__file__).parents[1]))

SCALES = (1, 10)
NAME, MODEL = "offers", "models:/offers/1"
DRILLYARD = (sys.executable, "-m", "drillyard")
REWARD = """
def exact(completions, answer, **_):
    return [float(text.strip() == str(wanted)) for text, wanted in zip(completions, answer)]
"""
#: A feature's name, and its seconds.
Timings = Iterator[tuple[str, float]]


class Project:
    """The task that `drillyard new` writes, and a table of sums, at one scale. Each interface has a home."""

    def __init__(self, folder: Path, base: Path, scale: int) -> None:
        self.folder, self.scale = folder, scale
        self.recipe = str(folder / NAME / "recipe.yaml")
        self.table = str(folder / "sums.yaml")
        self.requests = 8 * scale
        folder.mkdir()
        self.seconds_of(*DRILLYARD, "new", NAME)
        heldout = 24 * scale
        settings = yaml.safe_load(Path(self.recipe).read_text()) | {
            "model": {"base": str(base)},
            "scenarios": {"train": 64 * scale, "heldout": heldout, "validation": 8},
            "check": {"scenarios": 32 * scale},
            "compute": {"device": "cpu", "precision": "float32"},
            "evaluate": {"episodes": 0},
            "promote": {"min_scenarios": heldout},
        }
        settings["train"] |= {"warm_start_steps": 2 * scale, "steps": 2 * scale, "max_new_tokens": 48}
        settings["train"] |= {"scenarios_per_step": 2, "form_weight": 0}
        Path(self.recipe).write_text(yaml.safe_dump(settings))

        pairs = [divmod(number, 900) for number in Random(0).sample(range(900**2), 1000 * scale)]
        rows = [f"What is {left} plus {right}?,{left + right}\n" for left, right in pairs]
        (folder / "sums.csv").write_text("".join(["prompt,answer\n", *rows]))
        (folder / "rewards.py").write_text(REWARD)
        env = {"id": "dataset", "options": {"path": "sums.csv", "reward": "rewards.py:exact"}}
        Path(self.table).write_text(yaml.safe_dump({"name": "sums", "env": env}))

    def environment(self, home: str = "home") -> dict[str, str]:
        own = {name: value for name, value in os.environ.items() if not name.startswith(("DRILLYARD_", "MLFLOW_"))}
        return own | {"DRILLYARD_HOME": str(self.folder / home), "MLFLOW_DISABLE_TELEMETRY": "true"}

    def seconds_of(self, *command: str, **variables: str) -> float:
        """A command that fails has no figure, and its error is printed."""
        before = _seconds_of_children()
        environment = self.environment() | variables
        ended = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        if ended.returncode:
            print(f"{' '.join(command)} ended with {ended.returncode}:\n{ended.stderr[-2000:]}", file=sys.stderr)
            return nan
        return _seconds_of_children() - before

    def command(self, *arguments: str) -> float:
        return self.seconds_of(*DRILLYARD, *arguments)

    def in_python(self, work: Callable[["Project"], Timings], home: str) -> list[tuple[str, float]]:
        """Calls a function in a new process, as a user's program would."""
        with get_context("spawn").Pool(1) as pool:
            return pool.apply(_listed, (work, self, home))

    @contextmanager
    def serving(self, *arguments: str) -> Iterator[tuple[str, Callable[[], float]]]:
        """A server's address, and a function that gives the seconds that it has spent since the last call."""
        log = self.folder / "server.log"
        with log.open("w") as file:
            command = [*DRILLYARD, *arguments, "--port", "0"]
            server = subprocess.Popen(command, cwd=self.folder, env=self.environment(), stderr=file)
        spent = [0.0]

        def lap() -> float:
            spent.append(sum(psutil.Process(server.pid).cpu_times()[:2]))
            return spent[-1] - spent[-2]

        try:
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
                if server.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.1)
            httpx.get(f"{address[0]}/health", timeout=60, trust_env=False)
            yield address[0], lap
        finally:
            server.terminate()
            server.wait()


def _seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _listed(work: Callable[[Project], Timings], project: Project, home: str) -> list[tuple[str, float]]:
    environment = project.environment(home)
    os.environ.clear()
    os.environ.update(environment)
    with (project.folder / "python.log").open("a") as log:
        os.dup2(log.fileno(), 2)
    return list(work(project))


def _timed(call: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    started = time.process_time()
    call(*arguments, **options)
    return time.process_time() - started


def _fill_home(project: Project) -> Timings:
    """Gives the home two runs for each unit of scale, with one that `commands` times."""
    for _ in range(2 * project.scale - 2):
        drillyard.run(project.recipe)
    yield from ()


def commands(project: Project) -> Timings:
    run, recipe = project.command, project.recipe
    yield "`check`", run("check", recipe)
    yield "`check` of a table", run("check", project.table)
    yield "`play`", run("play", recipe, "--policy", "expert")
    yield "`estimate`", run("estimate", recipe, "--gpu", "H100")
    yield "`run`", run("run", recipe)
    yield "`promote --force`", run("promote", MODEL, "--force", "--reason", "A random model passes no gate.")
    project.in_python(_fill_home, "home")
    yield "`run`, cached", run("run", recipe)
    for arguments in (["runs"], ["show"], ["history", NAME], ["list"]):
        yield f"`{arguments[0]}`", median(run(*arguments) for _ in range(3))
    yield "`show --in all`", run("show", f"{NAME}-1", "--in", "all", "--policy", "all", "--sort", "worst")
    yield "`compare`", run("compare", f"{NAME}-1", "last")
    yield "`evaluate`", run("evaluate", recipe, "--policy", MODEL, "base", "--set", "seed=5")
    yield "`card`", run("card", MODEL)
    yield "`audit`", run("audit", MODEL)
    yield "`export`", run("export", MODEL)
    yield "`reproduce`", run("reproduce", MODEL)
    yield "`sweep`", run("sweep", recipe, "--trials", "2", "--until", "train")
    yield "`doctor`", run("doctor", recipe)
    yield "`clean`", run("clean")


def python(project: Project) -> Timings:
    yield from project.in_python(_calls, "python-home")


def _calls(project: Project) -> Timings:
    """One program's calls, each of which pays for the imports that it is the first to need."""
    recipe = project.recipe
    yield "`check`", _timed(drillyard.check, recipe)
    yield "`run`", _timed(drillyard.run, recipe)
    yield "`promote`, forced", _timed(drillyard.promote, MODEL, force=True, reason="A random model passes no gate.")
    yield "`run`, cached", _timed(drillyard.run, recipe)
    yield "`evaluate`", _timed(drillyard.evaluate, recipe, [MODEL, "base"], overrides={"seed": 5})
    yield "`audit`", _timed(drillyard.audit, MODEL)
    yield "`load`", _timed(drillyard.load, MODEL)
    model = drillyard.load(MODEL)
    yield "Questions to a loaded model", _timed(lambda: [model(text) for text in _questions(project)])


def _questions(project: Project, offset: int = 0) -> list[str]:
    return [f"A: ${10 + number}\nB: ${50 + offset}\nC: $42" for number in range(project.requests)]


def endpoints(project: Project) -> Timings:
    with project.serving("serve", MODEL) as (url, lap), httpx.Client(timeout=600, trust_env=False) as client:
        yield "`serve`, its start", lap()

        def chat(text: str, **options: Any) -> None:
            body = {"model": NAME, "messages": [{"role": "user", "content": text}], **options}
            client.post(f"{url}/v1/chat/completions", json=body).raise_for_status()

        def respond(text: str) -> None:
            client.post(f"{url}/v1/responses", json={"model": NAME, "input": text}).raise_for_status()

        ways = {
            "Chat, in turn": (chat, 1),
            "Chat, 8 at once": (chat, 8),
            "Chat, streamed": (partial(chat, stream=True), 1),
            "Responses": (respond, 1),
        }
        for offset, (name, (ask, clients)) in enumerate(ways.items()):
            with ThreadPoolExecutor(clients) as pool:
                list(pool.map(ask, _questions(project, offset)))
            yield name, lap()

    from openenv.core import GenericEnvClient

    with project.serving("serve-env", project.recipe) as (url, lap):
        yield "`serve-env`, its start", lap()
        with GenericEnvClient(base_url=url).sync() as env:
            for seed in range(10 * project.requests):
                env.reset(seed=seed)
                env.step({"text": '{"price": 1, "supplier": "A"}'})
        yield "OpenEnv's episodes", lap()


def pods(project: Project) -> Timings:
    """A Job's entry point. A folder and an SQLite file take the place of S3 and of MLflow's server."""
    from drillyard.cluster import pod
    from drillyard.cluster.dry_store import DryStore
    from drillyard.cluster.recipe_bundle import pack
    from drillyard.core.recipe import load_recipe

    def enter(entry: str, job: str, **arguments: Any) -> float:
        home = project.folder / "home"
        environment = {"DRILLYARD_STORE": str(home / "store"), "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db"}
        variables = {
            pod.ARGUMENTS_VARIABLE: json.dumps({"image": "benchmark", "environment": environment, **arguments}),
            pod.JOB_VARIABLE: job,
            pod.NAMESPACE_VARIABLE: "benchmark",
        }
        return project.seconds_of(sys.executable, "-m", "drillyard.cluster.entry", entry, **variables)

    # Packing would upload a local model, so the pod is given its folder instead.
    bundle = pack(load_recipe(project.recipe, ["model.base=some/model", "seed=7"]), DryStore)
    base = load_recipe(project.recipe).model.base
    recipe = json.dumps(json.loads(bundle.recipe) | {"model": {"base": base}})
    run = {"options": "", "recipe": recipe, "files": bundle.files, "draw_seed": False}
    yield "`run`", enter("run", "first", **run)
    yield "`run`, cached", enter("run", "second", **run)
    yield "`reproduce`", enter("reproduce", "third", model_uri=MODEL)
    with project.serving("serve", MODEL) as (url, _):
        yield "`verify`", enter("verify", "fourth", model_uri=MODEL, url=f"{url}/v1")


INTERFACES = {"command": commands, "python": python, "endpoint": endpoints, "pod": pods}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interfaces", nargs="+", choices=list(INTERFACES), default=list(INTERFACES))
    parser.add_argument("--scales", nargs="+", type=int, default=SCALES)
    parser.add_argument("--keep", type=Path, help="a new folder in which the projects stay, for a profiler")
    asked = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

    from tests.support.tiny import save_tiny_model

    with TemporaryDirectory() as temporary:
        folder = (asked.keep or Path(temporary)).resolve()
        base = save_tiny_model(folder / "base")
        projects = [Project(folder / f"times-{scale}", base, scale) for scale in asked.scales]
        headings = [f"Seconds at {scale}x" for scale in asked.scales]
        print(f"| Interface | Feature | {' | '.join(headings)} | The last, in imports of MLflow |")
        print("|---" * (len(headings) + 3) + "|")
        if "command" not in asked.interfaces:  # The others need its version.
            for project in projects:
                project.command("run", project.recipe)
        for interface, time_features in INTERFACES.items():
            if interface not in asked.interfaces:
                continue
            imports = [projects[0].seconds_of(sys.executable, "-c", "import mlflow") for _ in range(3)]
            for timings in zip(*map(time_features, projects), strict=True):
                cells = " | ".join(f"{seconds:.2f}" for _, seconds in timings)
                feature, last = timings[-1]
                print(f"| {interface} | {feature} | {cells} | {last / median(imports):.1f} |", flush=True)
        print(f"\nImporting MLflow took {median(imports):.2f} seconds.")


if __name__ == "__main__":
    main()
