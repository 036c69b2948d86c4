"""A version's model card, and its push to the Hugging Face Hub."""

import os
from typing import TYPE_CHECKING

from drillyard.core.credentials import redact
from drillyard.core.errors import InputError, ServiceError
from drillyard.core.progress import say
from drillyard.engine.models.hub import redact_hub_warnings
from drillyard.release.explanation.records import RunRecords
from drillyard.release.explanation.verdict import verdict_of
from drillyard.release.lineage.metadata import VersionMetadata
from drillyard.release.promotion.eligibility import recorded_decision
from drillyard.release.promotion.log import PromotionLog
from drillyard.release.report.card import model_card
from drillyard.storage.records.kinds import Kind, holds_weights
from drillyard.storage.records.merge import MODEL
from drillyard.storage.workspace import Workspace

if TYPE_CHECKING:
    from drillyard.storage.registry.versions import Version


def card_of(workspace: Workspace, metadata: VersionMetadata) -> str:
    log = PromotionLog(workspace.store, workspace.registry, metadata.version.name)
    moves, version = log.moves(), metadata.version
    decision = recorded_decision(workspace, version)
    # A version that was forced on past the gate's refusal has its history to say so.
    was_overruled = any(move.kind == "force" and move.version == version.number for move in moves)
    if decision is None or was_overruled:
        return model_card(metadata, moves, None)
    verdict = decision.explanation
    return model_card(
        metadata,
        moves,
        verdict or verdict_of(RunRecords(workspace.store, version.run_id, decision)),
    )


def require_hub_token() -> None:
    from huggingface_hub import get_token

    if not get_token():
        raise InputError(
            "A push to the Hub needs a token that may write. Set HF_TOKEN, or run `hf auth login`."
        )


def push_version(workspace: Workspace, version: "Version", repo: str, *, private: bool) -> str:
    """Pushes a version as one commit, unless the repository has its files, and returns the URL."""
    import huggingface_hub as hub

    require_hub_token()
    version.require_weights()
    metadata = VersionMetadata.of(workspace, version)
    merge = metadata.steps["publish"].result_of(Kind.MERGE)
    folder = workspace.store.open(merge, MODEL)
    names = [name.removeprefix(f"{MODEL}/") for name in merge.under(MODEL)]
    additions = [hub.CommitOperationAdd(name, folder / name) for name in names]
    additions.append(hub.CommitOperationAdd("README.md", card_of(workspace, metadata).encode()))
    redact_hub_warnings()
    api = hub.HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
    try:
        api.create_repo(repo, private=private, exist_ok=True)
        existing = api.model_info(repo)
        if private and not existing.private:
            raise InputError(
                f"{repo} is public, so nothing was pushed. Make it private, or allow that with "
                "publish.hub_private: false or `drillyard push --public`."
            )
        # An earlier version's shards would be loaded in place of, or beside, this one's.
        present = [file.rfilename for file in existing.siblings or ()]
        stale = [name for name in present if _is_weights(name) and name not in names]
        operations: list[hub.CommitOperation] = [*additions, *map(hub.CommitOperationDelete, stale)]
        commit = api.create_commit(
            repo, operations, commit_message=f"{version.name}, version {version.number}"
        )
    except InputError:
        raise
    # The Hub's client lets the exceptions of its HTTP and Xet libraries through.
    except Exception as error:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in (401, 403):
            raise InputError(
                f"The Hub does not let this token write to {repo}. Check HF_TOKEN."
            ) from error
        raise ServiceError(
            redact(f"The push to {repo} failed: {error}. The same command resumes.")
        ) from error
    url = redact(commit.commit_url)
    say(f"  Pushed to {url}")
    return url


def _is_weights(name: str) -> bool:
    """Whether a file of a repository is a shard of its model, or their index."""
    return "/" not in name and holds_weights(name.removesuffix(".index.json"))
