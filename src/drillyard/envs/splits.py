"""Seeded scenario sets whose splits never meet."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Literal

from drillyard.envs.protocol import Environment, Scenario, Span
from drillyard.seeds import derive_rng, derive_seed

Split = Literal["train", "validation", "heldout"]

# Stored models were gated under this table; changing it would leak their training data into later tests.
_SPLIT_BY_TENTH: tuple[Split, ...] = ("train",) * 7 + ("validation",) + ("heldout",) * 2


def split_of(episode: str) -> Split:
    return _SPLIT_BY_TENTH[derive_seed("split", episode) % 10]


def draw_scenarios(
    env: Environment, split: Split, count: int, difficulties: Sequence[str], span: Span, seed: int
) -> list[Scenario]:
    """Up to `count` scenarios from as many episodes. Difficulties alternate, so every leading part is stratified."""
    seen: set[str] = set()

    def stream(difficulty: str) -> Iterator[Scenario]:
        for episode in env.episodes(difficulty, derive_rng(seed, split, difficulty)):
            if episode not in seen and split_of(episode) == split:
                seen.add(episode)
                payload = env.scenario(episode, difficulty, span, derive_rng(seed, "scenario", episode))
                yield Scenario(f"{difficulty}-{episode}", episode, difficulty, payload)

    return list(islice(_alternate([stream(difficulty) for difficulty in difficulties]), count))


def _alternate(streams: list[Iterator[Scenario]]) -> Iterator[Scenario]:
    while streams:
        stream = streams.pop(0)
        if scenario := next(stream, None):
            yield scenario
            streams.append(stream)
