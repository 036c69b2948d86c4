"""The moves of the champion alias that a person orders."""

from typing import TYPE_CHECKING

from drillyard.errors import InputError, RefusalError
from drillyard.lineage.dossier import Dossier
from drillyard.lineage.signing import SIGNING_KEY, configured_signer
from drillyard.lineage.statements import VERSION, Account, store_statement
from drillyard.lineage.toolchain import Toolchain
from drillyard.progress import say
from drillyard.registry.promotions import Move, PromotionLog, standing
from drillyard.runs.attesting import audit_chain
from drillyard.runs.holds import holding
from drillyard.runs.order import Step
from drillyard.runs.resolve import code_identity
from drillyard.runs.run import Run
from drillyard.steps.context import Workspace
from drillyard.steps.promote import DECISION, Decision

if TYPE_CHECKING:
    from drillyard.lineage.chain import Chain
    from drillyard.registry.versions import Version


def promote_version(workspace: Workspace, model_uri: str) -> Decision:
    """Put a version before the gate, with the scenarios and settings of the last run that did."""
    version, store = workspace.registry.resolve(model_uri), workspace.store
    champion = PromotionLog(store, workspace.registry, version.name).settle()[1]
    # Before the run is opened, since its plan names code to run.
    chain = _require_sound(workspace, version)
    if champion and champion.number == version.number:
        return _unchanged(version)
    _require_key(chain)
    last = chain.inspector.account(version.decision) if version.decision else None
    run = Run.open(workspace, last.run_id if last and last.run_id else version.run_id)
    with holding(store):
        return store.load(Decision, run.execute(Step.PROMOTE, asked=True).manifest, DECISION)


def force_version(workspace: Workspace, model_uri: str, reason: str) -> Decision:
    """Nothing is played, so this works while the environment is down. The audit still applies."""
    version = workspace.registry.resolve(model_uri)
    with holding(workspace.store):
        merge = Dossier.of(workspace, version).steps["publish"].results[1] if version.statement else None
        if merge:
            workspace.store.on_use(merge.kind, merge.key)
        # Read again, since clean-up may have come just before the hold.
        version = workspace.registry.resolve(version.uri)
        _require_key(_require_sound(workspace, version))
        return _force(workspace, version, reason)


def _force(workspace: Workspace, version: "Version", reason: str) -> Decision:
    log = PromotionLog(workspace.store, workspace.registry, version.name)
    while True:
        last, champion = log.settle()
        if last and champion and last.version == champion.number == version.number:
            return _unchanged(version)
        replaced = champion if champion and champion.number != version.number else None
        # With no anchors, the regression set counts from here: whoever forces a version accepts what it has lost.
        move = Move.after(last, "force", version, replaced, reasons=[reason])
        if log.append(_attested(workspace, move, version)):
            log.settle()
            return Decision(model_uri=version.uri, promoted=True, champion_uri=version.uri, reasons=move.reasons)


def roll_back(workspace: Workspace, name: str, reason: str | None) -> Move:
    """Each rollback undoes one more promotion."""
    registry = workspace.registry
    log = PromotionLog(workspace.store, registry, name)
    last, champion = log.settle()
    if last is None or last.fallback is None:
        raise InputError(f"{name} has no earlier champion to go back to. `drillyard history {name}` lists its moves.")
    if (target := registry.version(name, last.fallback)) is None:
        raise InputError(
            f"Version {last.fallback} of {name}, the earlier champion, has been deleted. "
            "Name another with `drillyard promote MODEL_URI --force --reason TEXT`."
        )
    moves = log.moves()[: last.number]
    # A champion from before Drillyard has no chain, and is restored as it was.
    has_chain = target.statement or any(move.version == target.number for move in moves)
    # A rollback may be urgent, so it goes ahead without the key.
    if has_chain and (lack := _missing_key(_require_sound(workspace, target))):
        say(f"Warning: {lack}")
    earlier = [move for move in standing(moves)[-2:-1] if move.version == target.number]
    restored = {"fallback": None} | {key: getattr(move, key) for move in earlier for key in ("fallback", "anchors")}
    reasons = [reason or f"Rolled back from version {last.version}; no reason was given."]
    move = _attested(workspace, Move.after(last, "rollback", target, champion, reasons=reasons, **restored), target)
    if not log.append(move):
        # Trying again would undo a move that this person has not seen.
        raise RefusalError(f"The champion of {name} changed meanwhile. See `drillyard history {name}`.")
    log.settle()
    return move


def _unchanged(version: "Version") -> Decision:
    reasons = [f"{version.uri} is the champion already."]
    return Decision(model_uri=version.uri, promoted=False, champion_uri=version.uri, reasons=reasons)


def _require_sound(workspace: Workspace, version: "Version") -> "Chain":
    chain = audit_chain(workspace, version)
    if errors := chain.inspector.errors:
        opening = f"{version.uri} fails its audit, so it cannot become champion."
        raise RefusalError("\n".join([opening, *(f"- {error}" for error in errors)]))
    return chain


def _missing_key(chain: "Chain") -> str | None:
    entry = chain.inspector.source.entry
    if configured_signer() or not chain.inspector.envelopes[entry.statement or ""].signed:
        return None
    return f"{entry.uri} is signed, and a record made without {SIGNING_KEY} fails every audit that checks signatures."


def _require_key(chain: "Chain") -> None:
    if lack := _missing_key(chain):
        raise InputError(f"{lack} Set it.")


def _attested(workspace: Workspace, move: Move, version: "Version") -> Move:
    links = {VERSION: version.statement, "promote": version.decision}
    follows = {name: key for name, key in links.items() if key}
    toolchain = Toolchain.here(code_identity())
    account = Account(step="move", model=version.name, follows=follows, move=move, toolchain=toolchain)
    return move.model_copy(update={"statement": store_statement(workspace.store, account)})
