"""The functions of the Python API, which the commands of the same names call."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from drillyard.core.credentials import redact
from drillyard.core.errors import DrillyardError, InputError, RefusalError, ServiceError, suggest
from drillyard.ui.api.model import Model
from drillyard.ui.api.results import (
    AuditResult,
    CheckResult,
    EvaluationResult,
    PromotionResult,
    RunResult,
)

if TYPE_CHECKING:
    from drillyard.release.lineage.exports import Deployed
    from drillyard.release.lineage.sources import Source
    from drillyard.storage.registry.versions import Version
    from drillyard.storage.workspace import Workspace

PathLike = str | os.PathLike[str]
#: A YAML file, a built-in recipe's name, or the settings themselves.
RecipeSource = PathLike | Mapping[str, Any]
#: A function, or an item of `env.options.reward`, in which `function` may be a callable too.
Reward = Callable[..., Any] | str | Mapping[str, Any]
#: A function of a row and an endpoint, or its name as `file.py:function`.
Agent = Callable[..., Any] | str
#: `{"train.steps": 30}`, or `["train.steps=30"]` as for `--set`.
Overrides = Mapping[str, Any] | Sequence[str]
StepName = Literal["scenarios", "check", "train", "evaluate", "publish", "promote"]

MAX_REASON_CHARACTERS = 2000


@contextmanager
def named_errors() -> Iterator[None]:
    """Turns the failures that a user can act on into Drillyard's errors, without secrets."""
    from drillyard.core.outages import naming_full_disk
    from drillyard.envs.user_code import naming_user_code

    try:
        with naming_full_disk(), naming_user_code():
            yield
    except DrillyardError as error:
        error.args = (redact(str(error)),)
        raise
    except OSError as error:
        raise ServiceError(redact(f"A file or service failed: {error}")) from error


def run(
    recipe: RecipeSource,
    *,
    data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    agent: Agent | None = None,
    overrides: Overrides = (),
    until: StepName = "promote",
) -> RunResult:
    """Takes a recipe from scenarios to a registered model. It resumes, and reuses finished steps.

    `data` is a list of rows, a data frame or a `datasets.Dataset`. It, the `rewards` and the
    `agent` are stored with the run. A reward that fails its check raises `RefusalError`. A model
    that is not promoted is no error.
    """
    with named_errors():
        from drillyard.storage.records.steps import Step
        from drillyard.ui.api.inputs import open_recipe

        if until not in list(Step):
            raise InputError(f"until is {until!r}, which is no step. {suggest(str(until), Step)}")
        needs_model = Step.TRAIN in Step(until).and_earlier()
        context, file = open_recipe(
            recipe, overrides, data, rewards, agent, needs_model=needs_model, for_run=True
        )

        from drillyard.cluster.webhook import notify_move
        from drillyard.pipeline.local import run_pipeline

        outcome = run_pipeline(context, Step(until))
        result = RunResult(outcome, file)
        with _attached_to_refusal(result):
            if outcome.refusal:
                raise outcome.refusal
        if result.promoted and result.model_uri:
            notify_move("promoted", "promote", result.model_uri, result.reasons, outcome.verdict)
        return result


def check(
    recipe: RecipeSource,
    *,
    data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    agent: Agent | None = None,
    overrides: Overrides = (),
) -> CheckResult:
    """Tries to cheat the reward with scripted policies, and raises `RefusalError` if that works.

    It needs no model.
    """
    with named_errors():
        from drillyard.ui.api.inputs import open_recipe

        context, file = open_recipe(recipe, overrides, data, rewards, agent, needs_model=False)

        from drillyard.pipeline.check import check_all, require_passed
        from drillyard.pipeline.scenarios import all_scenarios
        from drillyard.storage.results import read_report

        with context.store.leases.held():
            checked = check_all(context, all_scenarios(context))
            reports = {key: read_report(context.store, checked[key]) for key in checked}
        result = CheckResult(reports, file)
        with _attached_to_refusal(result):
            require_passed(reports)
        return result


def evaluate(
    recipe: RecipeSource,
    policies: PathLike | Sequence[PathLike],
    *,
    data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    agent: Agent | None = None,
    overrides: Overrides = (),
) -> EvaluationResult:
    """Scores policies on the held-out scenarios, and compares the first with the rest.

    A policy is a script's name, `base`, a `models:/` URI, a model's folder or a server's URL.
    """
    with named_errors():
        from drillyard.ui.api.inputs import open_recipe

        names = list(dict.fromkeys(map(str, _listed(policies))))
        if not names:
            raise InputError(
                'policies is empty. Name at least one, such as ["models:/NAME@champion", "base"].'
            )
        context, _ = open_recipe(
            recipe, overrides, data, rewards, agent, needs_model="base" in names
        )

        from drillyard.pipeline.evaluate import evaluate_players
        from drillyard.pipeline.policies import find_players
        from drillyard.pipeline.scenarios import all_scenarios

        with context.store.leases.held():
            players = find_players(context, names)
            results = evaluate_players(context, all_scenarios(context), players)
            return EvaluationResult(context, results, policies=names)


def audit(
    target: PathLike,
    *,
    keys: Sequence[PathLike] = (),
    file: PathLike | None = None,
    export: PathLike | None = None,
) -> AuditResult:
    """Verifies a version back to its base model, and raises `RefusalError` if anything is amiss.

    `target` is a `models:/` URI, a bundle, or deployed weights. `keys` are public keys to trust,
    `file` is deployed weights that must be this version's, and `export` is where to write a bundle
    that verifies offline.
    """
    with named_errors():
        if export and (Path(export).is_dir() or not Path(export).parent.is_dir()):
            raise InputError(
                f"--export {export} is no file in an existing folder. "
                "Write a path such as model.zip."
            )

        from drillyard.release.lineage.audit import audit
        from drillyard.release.lineage.bundle import write_bundle
        from drillyard.release.lineage.signing import configured_trust

        trust = configured_trust([Path(key) for key in _listed(keys)])
        source, deployed = _audit_subject(str(target), file)
        report = audit(source, trust, deployed)
        result = AuditResult(report)
        with _attached_to_refusal(result):
            report.require_passed()
        if export:
            write_bundle(source, report.files, Path(export))
        return result


def promote(model_uri: str, *, force: bool = False, reason: str | None = None) -> PromotionResult:
    """Makes a version the champion if the gate finds it better, and raises `RefusalError` if not.

    `force` skips the gate but not the audit, and needs a `reason` for the history.
    """
    with named_errors():
        reason = recordable(reason)
        if force != bool(reason):
            raise InputError(
                "--force and --reason go together: "
                '--force --reason "why the gate should not decide".'
            )

        from drillyard.cluster.webhook import notify_move
        from drillyard.pipeline.review import promote_version
        from drillyard.release.promotion.manual import force_version
        from drillyard.serving.hub_champion import push_champion
        from drillyard.storage.workspace import workspace_from_environment

        workspace = workspace_from_environment()
        if reason:
            decision = force_version(workspace, str(model_uri), reason)
        else:
            decision = promote_version(workspace, str(model_uri))
        if decision.promoted:
            kind = "force" if force else "promote"
            notify_move(
                "promoted", kind, decision.model_uri, decision.reasons, decision.explanation
            )
        is_champion = decision.champion_uri == decision.model_uri
        if is_champion:
            push_champion(workspace, workspace.registry.resolve(decision.model_uri))
        result = PromotionResult(decision)
        with _attached_to_refusal(result):
            if not (is_champion or decision.promoted):
                raise RefusalError(f"The gate declined {decision.model_uri}.")
        return result


def load(model_uri: str) -> Model:
    """Loads a registered version into this process. It answers as it did when it was judged."""
    with named_errors():
        from drillyard.storage.workspace import workspace_from_environment

        registry = workspace_from_environment().registry
        version = registry.resolve(str(model_uri))
        if registry.served_decoding(version) is None:
            raise InputError(
                f"Drillyard did not register {version.uri}, so it does not know how to serve it."
            )

        from drillyard.serving.server import ChatServer

        return Model(version.uri, ChatServer(registry.model_folder(version)))


def recordable(reason: str | None) -> str | None:
    """A reason as the promotion log may hold it, or None if it says nothing."""
    if not reason:
        return None
    if len(reason) > MAX_REASON_CHARACTERS:
        raise InputError(
            f"--reason is longer than the limit of {MAX_REASON_CHARACTERS} characters. Shorten it."
        )
    valid_text = reason.encode(errors="replace").decode()
    return redact(valid_text.strip()) or None


def _listed(given: PathLike | Sequence[PathLike]) -> Sequence[PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else given


def _audit_subject(target: str, file: PathLike | None) -> tuple["Source", "Deployed | None"]:
    """Where the audit reads the version's evidence, and any deployed weights to hold against it."""
    from drillyard.release.lineage.bundle import BundleSource
    from drillyard.release.lineage.exports import Deployed, looks_deployed
    from drillyard.release.lineage.sources import LiveSource
    from drillyard.storage.workspace import workspace_from_environment

    workspace = workspace_from_environment()
    deployed = Deployed.at(Path(file)) if file else None
    if target.startswith("models:"):
        return LiveSource(workspace, workspace.registry.resolve(target)), deployed
    if file or not looks_deployed(Path(target)):
        return BundleSource(Path(target)), deployed
    deployed = Deployed.at(Path(target))
    return LiveSource(workspace, _deployed_version(workspace, deployed, target)), deployed


def _deployed_version(workspace: "Workspace", deployed: "Deployed", target: str) -> "Version":
    """The registered version that these weights come from."""
    from drillyard.core.progress import say
    from drillyard.release.lineage.exports import origins_of

    registry = workspace.registry
    origins = origins_of(deployed, workspace.store.backend)
    names = sorted(set(origins.values()))
    versions = []
    for name in filter(registry.has_model, names):
        versions += [version for version in registry.versions(name) if version.statement in origins]
    if not versions:
        raise RefusalError(
            f"{target} comes from a version of {names[0]} that the registry no longer has."
        )
    if len(versions) > 1:
        uris = ", ".join(version.uri for version in versions)
        say(f"{target} fits each of {uris}. To audit another, use --file.")
    # Of versions with the very same files, a champion is the likeliest to have been deployed.
    for version in versions:
        if registry.aliases(version.name).get("champion") == version.number:
            return version
    return versions[0]


@contextmanager
def _attached_to_refusal(result: object) -> Iterator[None]:
    """Lets a caller who catches a refusal read the result that led to it."""
    try:
        yield
    except RefusalError as refusal:
        refusal.result = result
        raise
