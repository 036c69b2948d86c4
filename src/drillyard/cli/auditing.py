"""The commands that verify where a model came from."""

from pathlib import Path
from typing import Annotated

import typer

from drillyard.cli.options import AsJson, outcome
from drillyard.cli.releasing import ModelUri
from drillyard.errors import InputError, RefusalError

commands = typer.Typer()

Keys = Annotated[
    list[Path] | None, typer.Option("--key", metavar="FILE", help="Public keys to trust, in PEM form. May be repeated.")
]


@commands.command()
def audit(
    target: Annotated[
        str, typer.Argument(metavar="MODEL_URI", help="A models:/ URI, a bundle, or a deployed file or folder.")
    ],
    keys: Keys = None,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a bundle that verifies offline.")] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Deployed weights that must be this version's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Verify a version's files, signatures, scores and promotion, back to its base model."""
    with outcome(as_json) as result:
        if export and (export.is_dir() or not export.parent.is_dir()):
            raise InputError(f"--export {export} is no file in an existing folder. Write a path such as model.zip.")

        from drillyard.cli.audit_views import show_audit
        from drillyard.lineage.audit import audit
        from drillyard.lineage.bundle import BundleSource, write_bundle
        from drillyard.lineage.exports import Deployed, looks_deployed, origin_of
        from drillyard.lineage.signing import configured_trust
        from drillyard.lineage.sources import LiveSource, Source
        from drillyard.workspace import workspace_from_environment

        trust = configured_trust(keys or ())
        deployed = Deployed.at(file) if file else None
        source: Source
        if target.startswith("models:"):
            workspace = workspace_from_environment()
            source = LiveSource(workspace, workspace.registry.resolve(target))
        elif not file and looks_deployed(Path(target)):
            workspace, deployed = workspace_from_environment(), Deployed.at(Path(target))
            name, statement = origin_of(deployed, workspace.store.backend)
            versions = [version for version in workspace.registry.versions(name) if version.statement == statement]
            if not versions:
                raise RefusalError(f"{target} comes from a version of {name} that the registry no longer has.")
            source = LiveSource(workspace, versions[0])
        else:
            source = BundleSource(Path(target))
        report = audit(source, trust, deployed)
        result |= report.as_json()
        if not as_json:
            show_audit(report)
        report.require_passed()
        if export:
            write_bundle(source, report.files, export)
            result["bundle"] = str(export)


@commands.command()
def reproduce(
    model_uri: ModelUri,
    keys: Keys = None,
    cluster: Annotated[bool, typer.Option("--cluster", help="Submit it to Kubeflow, in the recorded image.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a version's recipe again in a clean place, and compare. This runs its stored reward code."""
    with outcome(as_json) as result:
        from drillyard.cli.audit_views import show_reproduction
        from drillyard.cli.tables import show_lines
        from drillyard.lineage.metadata import audited_metadata
        from drillyard.lineage.signing import configured_trust
        from drillyard.pipeline.reproduce import recorded_image, reproduce
        from drillyard.workspace import workspace_from_environment

        workspace = workspace_from_environment()
        metadata = audited_metadata(workspace, model_uri, configured_trust(keys or ()))
        if cluster:
            from drillyard.cluster.reproduction import submit_reproduction

            image = recorded_image(metadata)
            result |= {"image": image, **submit_reproduction(metadata.version.uri, image)}
            show_lines({name: str(value) for name, value in result.items()})
            return
        reproduction = reproduce(workspace, metadata)
        result |= {"passed": reproduction.passed, **reproduction.model_dump(mode="json")}
        if not as_json:
            show_reproduction(reproduction)
        reproduction.require_reproduced()


@commands.command()
def compare(before: ModelUri, after: ModelUri, as_json: AsJson = False) -> None:
    """Show what changed in recipe, data, code and scores from one version to another."""
    with outcome(as_json) as result:
        from drillyard.cli.audit_views import show_comparison
        from drillyard.lineage.differences import compare_versions
        from drillyard.lineage.metadata import VersionMetadata
        from drillyard.workspace import workspace_from_environment

        workspace = workspace_from_environment()
        comparison = compare_versions(
            *(VersionMetadata.of(workspace, workspace.registry.resolve(u)) for u in (before, after))
        )
        result |= comparison.model_dump(mode="json")
        if not as_json:
            show_comparison(comparison)
