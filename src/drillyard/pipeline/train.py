"""Step 3: an optional warm start, then the steps of GRPO, ranking or DAgger."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from drillyard.core.metric_names import steps_of_task
from drillyard.core.progress import say
from drillyard.core.recipe.methods import settings_without_effect
from drillyard.core.recipe.tasks import TaskKey
from drillyard.envs.rollout.records import read_lines
from drillyard.pipeline.check import require_passed
from drillyard.pipeline.interrupted import checkpoints_for
from drillyard.pipeline.step import Earlier, StepResult
from drillyard.pipeline.watching import Watcher
from drillyard.release.context.run import Context
from drillyard.release.evaluation.turn_summary import first_turns, shared_system_prompt
from drillyard.storage.keys import Identified, code_digest, keyed_inputs
from drillyard.storage.records.kinds import Kind
from drillyard.storage.records.manifest import Manifest, digest_of
from drillyard.storage.records.scenarios import HELDOUT, TRAIN, VALIDATION
from drillyard.storage.records.steps import Step
from drillyard.storage.records.training import METRICS_FILE, SUMMARY, WEIGHTS, TrainingSummary
from drillyard.storage.records.transcripts import RunningTraining, running_training_key
from drillyard.storage.results import read_reports, read_scenarios, stored_scenarios
from drillyard.storage.store import key_for
from drillyard.train import examples
from drillyard.train.history import Journal
from drillyard.train.inputs import Attempt, LearnerSettings, TaskInputs, TrainingInputs
from drillyard.train.launch import run_distributed
from drillyard.train.rollout_log import RolloutLog
from drillyard.train.tensorboard import EventWriter


def step(context: Context, earlier: Earlier) -> StepResult:
    store, plan = context.store, context.plan
    assert plan.base is not None
    require_passed(read_reports(store, earlier[Step.CHECK]))
    manifest = train(context, earlier[Step.SCENARIOS].results)
    history = read_lines(store.open(manifest, METRICS_FILE))
    return StepResult(
        manifest,
        {"train/steps_done": len(history)},
        facts={
            "inputs": plan.base.archives,
            "base": plan.base,
            "base_files": context.base_files,
            "parent": plan.parent,
            "code_changes": store.load(TrainingSummary, manifest, SUMMARY).code_changes,
        },
        on_recorded=lambda tracker, record: tracker.log_training(history),
    )


def train(context: Context, scenarios: Mapping[TaskKey, Manifest]) -> Manifest:
    if context.recipe.train.steps:
        _announce_method(context)
    training = Training(context, scenarios)
    manifest = context.store.produce(Kind.TRAIN, training.inputs, training.run_on_this_machine)
    training.checkpoints.clear()
    summary = context.store.load(TrainingSummary, manifest, SUMMARY)
    if summary.stopped:
        say(f"  {summary.stopped}")
    if summary.best_step:
        say(
            f"  The weights of step {summary.best_step} did best in validation, and are kept "
            "instead of the last."
        )
    return manifest


class Training:
    """A run's training, with its key, its checkpoints and its processes.

    It imports heavy modules late, since a reused step should not wait for torch.
    """

    def __init__(self, context: Context, scenarios: Mapping[TaskKey, Manifest]) -> None:
        self._context = context
        self._inputs = training_inputs(context, scenarios)
        #: What its manifest holds, and its key is made from.
        self.inputs = keyed_inputs("drillyard.train.training:train", self._inputs)
        self.key = key_for(self.inputs)
        self.checkpoints = checkpoints_for(context, scenarios, self.key)

    def run_on_this_machine(self, folder: Path) -> None:
        """Trains in this process, or in one for each GPU."""
        from drillyard.engine.models.hardware import count_processes
        from drillyard.train.training import drift_term

        context = self._context
        processes = count_processes(context.recipe.compute)
        rehearse_once(context)
        if processes == 1 or not context.recipe.train.steps:
            self.run(folder)
            return
        drift_term(self._inputs)  # Once, before the workers look for its answers.
        arguments = ["-m", "drillyard.pipeline.worker", context.plan.run_id, str(folder)]
        run_distributed(arguments, processes, context.workspace.as_environment())

    def weights_at(self, step: int, scratch: Path) -> Path:
        """Trains up to a step, unless that has been done. A later training goes on from there."""
        reached = self.checkpoints.at(step)
        if reached:
            return reached
        rehearse_once(self._context)
        self.run(scratch, pause_at=step)
        # There is no checkpoint where the training has come to its end.
        return self.checkpoints.at(step) or scratch / WEIGHTS

    def run(self, folder: Path, pause_at: int | None = None) -> None:
        """Does this process's part of the training. Only rank 0 writes to the folder."""
        from drillyard.engine.models.hardware import choose_hardware
        from drillyard.release.report.plots import plot_rewards
        from drillyard.train import distributed, training

        recipe = self._context.recipe
        distributed.join(choose_hardware(recipe.compute).device)
        checkpoint = self.checkpoints.latest() if recipe.train.steps else None
        with ExitStack() as cleanup:
            journal = self._open_journal(cleanup) if distributed.is_rank_zero() else Journal()
            attempt = Attempt(journal, checkpoint, self.checkpoints.change, pause_at)
            training.train(replace(self._inputs, attempt=attempt), folder)
        if distributed.is_rank_zero() and pause_at is None:
            steps = read_lines(folder / METRICS_FILE)
            for key in recipe.trained_keys:
                name = f"reward_curve-{key}.png" if key else "reward_curve.png"
                plot_rewards(steps_of_task(steps, key), folder / name)

    def _open_journal(self, cleanup: ExitStack) -> Journal:
        context = self._context
        name, run_id = context.recipe.name, context.plan.run_id
        watcher = Watcher(context, self._inputs.tasks)
        listeners = [context.report_training, watcher.report]
        if "tensorboard" in context.recipe.train.trl.report_to:
            events = EventWriter(context.workspace.home / "tensorboard" / name / run_id)
            listeners.append(cleanup.enter_context(closing(events)).report)

        def report(steps: Sequence[dict[str, float]]) -> None:
            for listener in listeners:
                listener(steps)

        rollouts = RolloutLog(context.store, self.key, watcher.measure)
        cleanup.callback(rollouts.close)
        if context.recipe.train.steps:
            running = RunningTraining(key=self.key)
            context.store.backend.write(running_training_key(run_id), running.encode())
        return Journal(name, report, rollouts.add, self.checkpoints.save)


def training_inputs(context: Context, scenarios: Mapping[TaskKey, Manifest]) -> TrainingInputs:
    recipe, plan, store = context.recipe, context.plan, context.store
    choice = plan.choice
    assert choice is not None

    tasks = tuple(_task_inputs(task, scenarios[task.task_key]) for task in context.trained)
    longest_answer = max(task.max_new_tokens for task in tasks)
    parent = None
    if plan.parent:
        trained = plan.parent.train
        parent = Identified(trained.digest_under(WEIGHTS), lambda: store.open(trained, WEIGHTS))
    # The first release's plans had neither form steps nor a system prompt in the drift term.
    is_first_release = plan.training_rules == 1
    system_prompt = None
    if recipe.train.drift_weight and not is_first_release:
        prompts = {shared_system_prompt(own.env, first_turns(own.task)) for own in context.trained}
        # A version whose tasks' prompts differ is served without one.
        system_prompt = prompts.pop() if len(prompts) == 1 else None
    needs_form = recipe.decoding.grammar and not recipe.promote.grammar_only
    chosen = {"method": choice.method, "optimiser": choice.optimiser, "automatic": choice.automatic}
    if choice.may_search:
        chosen["may_search"] = True
    if choice.credits_turns:
        chosen["credits_turns"] = True
    return TrainingInputs(
        learner=LearnerSettings.of(recipe),
        train=recipe.train.model_copy(update={"max_new_tokens": longest_answer}),
        choice=Identified(chosen, lambda: choice),
        tasks=tasks,
        base=Identified(context.start_identity, lambda: context.start_folder),
        parent=parent,
        system_prompt=Identified(digest_of(system_prompt), lambda: system_prompt),
        form_steps=needs_form and recipe.train.form_weight > 0 and not is_first_release,
        resumes_after_change=recipe.train.resume_after_change,
        store=store,
    )


def _task_inputs(context: Context, scenarios: Manifest) -> TaskInputs:
    recipe = context.recipe
    identity = {
        "env": context.env_identity,
        "name": context.task_key,
        "weight": context.task_plan.weight,
        **recipe.env.model_dump(mode="json", include={"roles", "others"}),
    }
    return TaskInputs(
        task=Identified(identity, lambda: context.task),
        scenarios=stored_scenarios(context.store, scenarios, TRAIN),
        validation=stored_scenarios(context.store, scenarios, VALIDATION),
        max_new_tokens=recipe.train.max_new_tokens,
        warm_start_from=recipe.train.warm_start_from,
        examples=_examples(context, scenarios),
    )


def rehearse_once(context: Context) -> None:
    """Tries the merge before training, unless this model has passed already."""
    from drillyard.train.rehearsal import RehearsalInputs, rehearse

    recipe = context.recipe
    inputs = RehearsalInputs(
        model=Identified(context.start_identity, lambda: context.start_folder),
        lora=recipe.train.lora,
        decoding=recipe.decoding.model_copy(update={"date": None}),
        compute=recipe.compute,
        dtype="bfloat16" if recipe.publish.dtype == "auto" else recipe.publish.dtype,
        store=context.store,
    )
    context.store.compute(Kind.REHEARSAL, rehearse, inputs)


def _examples(
    context: Context, scenarios: Manifest
) -> Identified[list[examples.Demonstration]] | None:
    if not context.recipe.train.warm_start_file:
        return None

    def read() -> list[examples.Demonstration]:
        path = context.own_file("train.warm_start_file")
        assert path is not None
        training = read_scenarios(context.store, scenarios, TRAIN)
        heldout = read_scenarios(context.store, scenarios, HELDOUT)
        return examples.examples_without_heldout(path, context.env, training, heldout)

    # The file is among the user's own, which the task's identity covers.
    identity = {"heldout": scenarios.digest_under(HELDOUT), "code": code_digest(examples.__name__)}
    return Identified(identity, read)


def _announce_method(context: Context) -> None:
    choice = context.plan.choice
    assert choice is not None
    say(
        f"  The method is {choice.method}, since {choice.reason}. "
        f"The optimiser is {choice.optimiser}."
    )
    unused = settings_without_effect(context.recipe, choice.method)
    if unused:
        say(f"  With them, these settings have no effect: {', '.join(unused)}.")
