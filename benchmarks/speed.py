"""Drillyard against stock TRL and transformers: the same weights, prompts, decoding and limits, in turns."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from math import ceil
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from measures import Evaluation, Timing, matrix_rate
from workloads import NAMES, Workload

from drillyard.engine.models.hardware import choose_hardware

PARTS = ("step", "extras", "evaluation")
EVALUATED = {"decisions": 64, "episodes": 32}
COLUMNS = "| | Step | Sampling | Update | Tokens sampled, updated | Answers | Flat | Loaded, peak | Of matrix rate |"


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that its peak memory is its own."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_timed_fairly, function, *arguments).result()


def _timed_fairly(function: Callable[..., Any], *arguments: Any) -> Any:
    """On one thread of a CPU, every stopwatch counts processor time, which other programs hardly disturb."""
    if torch.get_num_threads() == 1 and not torch.cuda.is_available():
        time.perf_counter = time.process_time
    return function(*arguments)


def side(name: str, *arguments: Any) -> Any:
    """Calls a contender's function, such as `ours.train`. Its process then holds no library of the other's."""
    module, function = name.split(".")
    return getattr(import_module(module), function)(*arguments)


def mean(timings: Sequence[Timing], field: str = "seconds") -> float:
    return fmean(getattr(step, field) for timing in timings for step in timing.steps)


def peak(timings: Sequence[Timing]) -> int:
    return max(timing.peak_bytes for timing in timings)


def show(label: str, timings: Sequence[Timing], rate: float) -> None:
    step, sampling = mean(timings), mean(timings, "sampling_seconds")
    cells = [
        f"{step:.2f} s | {sampling:.2f} s | {step - sampling:.2f} s",
        f"{mean(timings, 'sampled_tokens'):,.0f}, {mean(timings, 'updated_tokens'):,.0f}",
        f"{fmean(t.completion_tokens for t in timings):.0f} | {fmean(t.flat_share for t in timings):.0%}",
        f"{timings[0].loaded_bytes / 1e9:.2f}, {peak(timings) / 1e9:.2f} GB",
        f"{mean(timings, 'flops') / step / rate:.0%}",
    ]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def best_micro_batch(workload: Workload, sizes: Sequence[int]) -> int:
    """Tried on short steps: an update's cost for a token does not depend on their number."""
    least = workload.recipe().train.scenarios_per_step
    steps = {
        size: side("stock.train", workload.shortened(size * ceil(least / size)), 1, size, False).steps[0]
        for size in sizes
    }
    costs = {size: 1000 * (step.seconds - step.sampling_seconds) / step.updated_tokens for size, step in steps.items()}
    print("Stock update by micro-batch:", ", ".join(f"{size}: {costs[size]:.2f} ms a token" for size in sizes))
    return min(costs, key=costs.__getitem__)


def compare_steps(workload: Workload, options: argparse.Namespace, rate: float) -> None:
    sizes = options.micro_batches
    size = in_new_process(best_micro_batch, workload, sizes) if len(sizes) > 1 else sizes[0]
    theirs, own = [], []
    for seed in range(options.rounds):
        theirs.append(
            in_new_process(side, "stock.train", workload.but(f"seed={seed}"), options.steps, size, options.continuous)
        )
        own.append(in_new_process(side, "ours.train", workload.but(f"seed={seed}"), options.steps))
    print(COLUMNS)
    show(f"Stock TRL, micro-batch {size}{', continuous' if options.continuous else ''}", theirs, rate)
    show("Drillyard", own, rate)
    rounds = ", ".join(f"{mean([a]) / mean([b]):.1f}" for a, b in zip(theirs, own, strict=True))
    print(f"{mean(theirs) / mean(own):.1f} times as fast ({rounds}), in {peak(own) / peak(theirs):.0%} of the memory.")


def show_extras(workload: Workload, rate: float) -> None:
    recipe = workload.recipe()
    print(COLUMNS)
    for label, steps, overrides in (
        ("Drillyard", 5, []),
        ("a token budget of 384", 5, ["compute.token_budget=384"]),
        ("skipping flat groups", 5, ["train.entropy_bonus=0"]),
        ("with the grammar", 5, ["decoding.grammar=true"]),
        ("ten times the rollouts", 1, [f"train.scenarios_per_step={10 * recipe.train.scenarios_per_step}"]),
    ):
        show(label, [in_new_process(side, "ours.train", workload.but(*overrides), steps)], rate)


def compare_evaluation(workload: Workload, options: argparse.Namespace) -> None:
    count, own = EVALUATED[workload.name], []
    by_batch: dict[int, list[Evaluation]] = {size: [] for size in options.batch_sizes}
    for _ in range(options.rounds):
        for size, theirs in by_batch.items():
            theirs.append(in_new_process(side, "stock.evaluate", workload, count, size))
        own.append(in_new_process(side, "ours.evaluate", workload, count))
    size, theirs = min(by_batch.items(), key=lambda pair: sum(run.seconds for run in pair[1]))
    stock_seconds, seconds = (fmean(run.seconds for run in side) for side in (theirs, own))
    rounds = ", ".join(f"{a.seconds / b.seconds:.1f}" for a, b in zip(theirs, own, strict=True))
    alike = sum(a == b for a, b in zip(own[0].answers, theirs[0].answers, strict=True))
    print(
        f"Evaluating {count} episodes: transformers {stock_seconds:.1f} s for {theirs[0].tokens:,} tokens in batches "
        f"of {size}, Drillyard {seconds:.1f} s for {own[0].tokens:,}; {stock_seconds / seconds:.1f} times as fast "
        f"({rounds}). {alike} episodes went alike."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=1, help="timed steps in a round")
    parser.add_argument("--micro-batches", nargs="+", type=int, default=(2, 4, 8))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=(8, 32), help="of transformers' generation")
    parser.add_argument("--continuous", action="store_true", help="stock TRL samples by continuous batching")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the warm-started weights between calls")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.workloads:
            workload = Workload(name, (options.keep or Path(scratch)).resolve() / name, options.set)
            if not workload.adapter.exists():
                in_new_process(workload.prepare)
            hardware = choose_hardware(workload.recipe().compute)
            rate = in_new_process(matrix_rate, hardware.device, hardware.dtype)
            print(f"\n{name}: {hardware.device}, {hardware.dtype}, {rate / 1e9:,.0f} GFLOP/s", flush=True)
            if "step" in options.parts:
                compare_steps(workload, options, rate)
            if "extras" in options.parts and name == "decisions":
                show_extras(workload, rate)
            if "evaluation" in options.parts and name in EVALUATED:
                compare_evaluation(workload, options)


if __name__ == "__main__":
    main()
