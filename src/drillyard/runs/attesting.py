"""A run's statements, and what lineage tells its gate."""

import os
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from drillyard.lineage.chain import Chain
from drillyard.lineage.inspector import Inspector, UnreadableError
from drillyard.lineage.rechecks import Rechecks
from drillyard.lineage.signing import Trust, configured_trust
from drillyard.lineage.sources import LiveSource
from drillyard.lineage.statements import PARENT, VERSION, Account, StepName, run_key, store_statement
from drillyard.lineage.toolchain import Toolchain, installed_source
from drillyard.registry.promotions import Move, PromotionLog
from drillyard.runs.order import Step
from drillyard.steps.context import Context, Workspace
from drillyard.steps.promote import DECISION, Decision
from drillyard.steps.publish import merged_model
from drillyard.store import Manifest
from drillyard.store.manifest import FileEntry, Record

if TYPE_CHECKING:
    from drillyard.registry.versions import Version


class StepRecord(Record):
    manifest: Manifest
    seconds: float
    reused: bool
    #: The key of the step's statement.
    statement: str
    model_uri: str | None = None


def audit_chain(workspace: Workspace, version: "Version") -> Chain:
    """What a version must pass to become champion: its audit, but for the alias and other versions' moves."""
    chain = Chain(Inspector(LiveSource(workspace, version), configured_trust()))
    chain.check_version()
    chain.check_decisions(PromotionLog(workspace.store, workspace.registry, version.name).moves())
    if version.weights_removed:
        chain.inspector.fault("file", f"Clean-up removed the weights of {version.uri}. Run its recipe again.")
    return chain


@dataclass(frozen=True)
class RunNotary:
    context: Context
    #: The run's finished steps before the one at hand.
    earlier: Mapping[Step, StepRecord]

    def attest_step(self, step: Step, manifest: Manifest, **facts: Any) -> str:
        context, plan, store = self.context, self.context.plan, self.context.store
        results, links = [manifest], {}
        if step is Step.SCENARIOS:
            facts["inputs"] = [plan.user_code] if plan.user_code else []
            facts["source"] = installed_source(context.env, store.backend.mirror(""))
            facts["remote"] = context.env.blocking or not context.env.replayable
        elif step is Step.TRAIN:
            facts["inputs"] = plan.base.archives if plan.base else []
            facts |= {"base": plan.base, "base_files": context.base_files, "parent": plan.parent}
        elif step is Step.PUBLISH:
            results.append(merged_model(store, manifest))
        elif step is Step.PROMOTE:
            decision = store.load(Decision, manifest, DECISION)
            results += [decision.evidence] if decision.evidence else []
            links = {VERSION: context.workspace.registry.resolve(decision.model_uri).statement}
        return self._store(step.value, links, results=results, **facts)

    def attest_version(self, publish: str, files: dict[str, FileEntry]) -> str:
        return self._store("register", {Step.PUBLISH: publish}, files=files)

    def attest(self, move: Move, version: "Version", evidence: Manifest) -> Move:
        statement = self._store("move", {VERSION: version.statement}, results=[evidence], move=move)
        return move.model_copy(update={"statement": statement})

    def faults(self, version: "Version") -> list[str]:
        # The version may be an earlier run's, whose weights this run arrived at again.
        chain = audit_chain(self.context.workspace, version)
        chain.walk(record.statement for record in self.earlier.values())
        for step, record in self.earlier.items():
            account = chain.inspector.account(record.statement)
            if account and (account.run_id, account.results[:1]) != (self.context.plan.run_id, [record.manifest]):
                place = chain.inspector.locate(run_key(self.context.plan.run_id, step))
                chain.inspector.fault("chain", f"{place} does not agree with its statement.")
        return chain.inspector.errors

    def trained_on(self, version: "Version") -> Set[str]:
        inspector = Inspector(LiveSource(self.context.workspace, version), Trust())
        env, seen = self.context.recipe.env.name, set[str]()
        # A damaged champion must not stop a successor: whatever it has seen can only be to its own advantage.
        with suppress(UnreadableError):
            head = inspector.account(version.statement) if version.statement else None
            for scenarios, episodes in Rechecks(inspector).trained_on(head) if head else ():
                seen |= episodes if scenarios.env_name == env else set()
        return seen

    def _store(self, step: StepName, links: Mapping[str, str | None], **facts: Any) -> str:
        context, plan = self.context, self.context.plan
        parent = plan.parent and context.workspace.registry.version(plan.parent.name, plan.parent.version)
        follows = {PARENT: parent.statement if parent else None}
        follows |= {**{step.value: record.statement for step, record in self.earlier.items()}, **links}
        account = Account(
            step=step,
            model=plan.recipe.name,
            recipe=plan.recipe.model_dump(mode="json"),
            run_id=plan.run_id,
            kubeflow_run_id=os.environ.get("DRILLYARD_KUBEFLOW_RUN_ID") or None,
            plan=context.store.measure(run_key(plan.run_id, "plan")),
            follows={str(name): key for name, key in follows.items() if key},
            waivers=plan.recipe.check.waive,
            toolchain=Toolchain.here(context.code),
            **facts,
        )
        return store_statement(context.store, account)
