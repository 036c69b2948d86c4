"""The commands that send runs to Kubeflow, and the one that checks a set-up."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from drillyard.cli.options import AsJson, Overrides, RecipeArgument, outcome
from drillyard.errors import InputError, ServiceError, blaming

if TYPE_CHECKING:
    from drillyard.cluster.kubeflow import Kubeflow
    from drillyard.cluster.settings import ClusterFile

commands = typer.Typer()

OptionalRecipe = Annotated[str | None, typer.Argument(metavar="[RECIPE]", help="A YAML file or a built-in name.")]
ClusterPath = Annotated[
    Path | None, typer.Option("--cluster", metavar="FILE", envvar="DRILLYARD_CLUSTER", help="The cluster file.")
]
Image = Annotated[str | None, typer.Option(help="The image of every task.")]
Gpus = Annotated[int | None, typer.Option(min=0, help="Accelerators for training; 0 runs on CPUs.")]
Secret = Annotated[str | None, typer.Option(metavar="NAME", help="The Secret whose keys become the tasks' variables.")]
Host = Annotated[str | None, typer.Option(metavar="URL", help="Kubeflow Pipelines; or KF_PIPELINES_ENDPOINT.")]
Namespace = Annotated[str | None, typer.Option(help="For multi-user Kubeflow; or DRILLYARD_KUBEFLOW_NAMESPACE.")]
TokenFile = Annotated[Path | None, typer.Option(help="Holds a bearer token; or DRILLYARD_KUBEFLOW_TOKEN.")]


@commands.command()
def submit(
    recipe: RecipeArgument,
    overrides: Overrides = None,
    cluster: ClusterPath = None,
    image: Image = None,
    gpus: Gpus = None,
    secret: Secret = None,
    host: Host = None,
    namespace: Namespace = None,
    token_file: TokenFile = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the run, and exit with 1 if it fails.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start one run of a recipe on Kubeflow."""
    with outcome(as_json) as result:
        from drillyard.cli.tables import show_lines
        from drillyard.cluster.launch import Launch
        from drillyard.recipe import load_recipe

        loaded, settings = load_recipe(recipe, overrides or ()), _settings(cluster, image, gpus, secret)
        kubeflow = _kubeflow(settings, host, namespace, token_file, launches=True)
        with blaming(recipe):
            launch = Launch.of(loaded, settings, kubeflow.version)
        result |= kubeflow.submit(launch, loaded.name)
        show_lines({"Kubeflow run": result["run_id"], "Page": result["url"]})
        if wait:
            result["state"] = kubeflow.wait(result["run_id"]).lower()
            if result["state"] != "succeeded":
                raise ServiceError(f"The run ended as {result['state']}. Its page and its MLflow run tell why.")


@commands.command()
def schedule(
    recipe: OptionalRecipe = None,
    cron: Annotated[str | None, typer.Option(help='Five fields, such as "0 2 * * *".')] = None,
    name: Annotated[str | None, typer.Option(help="The schedule's name; by default the recipe's.")] = None,
    list_all: Annotated[bool, typer.Option("--list", help="Show the schedules.")] = False,
    remove: Annotated[str | None, typer.Option(metavar="NAME", help="Remove a schedule.")] = None,
    sync: Annotated[Path | None, typer.Option(metavar="FILE", help="Apply a cluster file's schedules.")] = None,
    overrides: Overrides = None,
    cluster: ClusterPath = None,
    image: Image = None,
    gpus: Gpus = None,
    secret: Secret = None,
    host: Host = None,
    namespace: Namespace = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """Run a recipe on Kubeflow at set times, on new scenarios each time. Repeating it changes nothing."""
    with outcome(as_json) as result:
        if sum(map(bool, (recipe, list_all, remove, sync))) != 1 or bool(recipe) != (cron is not None):
            raise InputError('Give one of: RECIPE --cron "0 2 * * *", --list, --remove NAME or --sync FILE.')
        if not recipe and (name or overrides):
            raise InputError("--name and --set go with a RECIPE. Remove them.")

        from drillyard.cli.tables import show_lines
        from drillyard.cluster import schedules

        settings = _settings(sync or cluster, image, gpus, secret)
        launches = bool(recipe or (sync and settings.schedules))
        kubeflow = _kubeflow(settings, host, namespace, token_file, launches=launches)
        if list_all:
            result["schedules"] = _list(kubeflow)
            return
        if remove:
            schedules.remove(kubeflow, remove)
            result["changes"] = {remove: "removed"}
        elif sync:
            result["changes"] = schedules.sync(kubeflow, settings, sync)
        elif recipe:
            result["changes"] = schedules.add(kubeflow, settings, recipe, overrides or (), cron or "", name)
        show_lines(result["changes"] or {"Schedules": "none"})


@commands.command()
def doctor(
    recipe: OptionalRecipe = None,
    overrides: Overrides = None,
    cluster: ClusterPath = None,
    host: Host = None,
    namespace: Namespace = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """Try the store, MLflow, the device, the base model and Kubeflow, and say what to fix."""
    with outcome(as_json) as result:
        from drillyard.cli.tables import show_text
        from drillyard.cluster.doctor import examine
        from drillyard.recipe import builtin_recipes, load_recipe

        loaded = load_recipe(
            recipe or next(name for name in builtin_recipes() if name.endswith("-quick")), overrides or ()
        )
        findings = []
        for finding in examine(loaded, cluster, host, namespace, token_file):
            show_text(f"{finding.check:<9} {finding.severity:<8} {finding.message}")
            findings.append(finding)
        failed = [finding.check for finding in findings if finding.severity == "error"]
        result |= {"passed": not failed, "findings": [finding.model_dump() for finding in findings]}
        if failed:
            raise ServiceError(f"To be fixed: {', '.join(failed)}.")


def _settings(path: Path | None, image: str | None, gpus: int | None, secret: str | None) -> "ClusterFile":
    from drillyard.cluster.settings import load_cluster_file

    given = {"image": image, "accelerator_count": gpus, "secret": secret}
    return load_cluster_file(path, {key: value for key, value in given.items() if value is not None})


def _kubeflow(
    settings: "ClusterFile", host: str | None, namespace: str | None, token_file: Path | None, *, launches: bool
) -> "Kubeflow":
    from drillyard.cluster.kubeflow import Address, Kubeflow
    from drillyard.cluster.spec import shortcomings
    from drillyard.progress import say

    kubeflow = Kubeflow(Address.find(host, namespace, token_file), settings.pipelines_version)
    if launches and (warning := shortcomings(kubeflow.version)):
        say(f"Warning: {warning}")
    return kubeflow


def _list(kubeflow: "Kubeflow") -> list[dict[str, Any]]:
    from drillyard.cli.tables import show_table
    from drillyard.cluster.schedules import existing

    rows = [
        {"name": s.name, "cron": s.stamp.cron, "owner": s.stamp.drillyard_owner, "enabled": s.enabled, "id": s.id}
        for s in sorted(existing(kubeflow), key=lambda schedule: schedule.name)
    ]
    columns = ["name", "cron", "owner", "enabled"]
    show_table(f"Schedules: {len(rows)}", columns, [[str(row[column]) for column in columns] for row in rows])
    return rows
