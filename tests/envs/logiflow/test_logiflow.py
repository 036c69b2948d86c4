import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard.envs.logiflow.environment import LogiFlow
from drillyard.envs.logiflow.network import EXITS, LEVELS, NODES, RETAILERS
from drillyard.envs.logiflow.world import Cargo, Disruption, Move, World

ENV = LogiFlow()
actions = st.lists(st.none() | st.integers(0, 99) | st.text(max_size=5), max_size=50)


def played(seed, difficulty, choices, env=ENV):
    game = env.game(seed, difficulty)
    for choice in choices:
        game.play(env.scripts().legal(game.turn(), Random(choice)) if isinstance(choice, int) else str(choice))
        yield game


@given(st.integers(0, 2**48), st.sampled_from(list(LEVELS)), actions)
def test_freight_is_conserved_under_any_actions(seed, difficulty, choices):
    for game in played(seed, difficulty, choices):
        world = game.world
        waiting = [sum(volume for volume, _ in world.queues[node]) for node in NODES if node not in RETAILERS]
        on_the_road = sum(volume for lots in world.transit.values() for _, (volume, _) in lots)
        assert waiting == world.loads[: len(waiting)]
        assert min(world.loads) >= 0
        assert world.ledger.supplied == sum(waiting) + on_the_road + world.ledger.delivered


@pytest.mark.parametrize(("deadline", "on_time"), [(30, 20), (5, 0)])
def test_deadline_and_priority_travel_with_the_cargo(deadline, on_time):
    world = World(1, LEVELS["easy"])
    world.calm, world.disruptions, world._open_step = True, {}, lambda: None
    world.queues, world.loads = [[] for _ in NODES], [0] * len(NODES)
    world._unload(2, (20, Cargo(deadline, priority=2, retailer=11, priority_deadline=deadline)))
    world.step(Move(2, 6, 20))
    for _ in range(20):
        world.step(None)
    assert (world.ledger.delivered, world.ledger.on_time) == (20, on_time)
    assert (world.ledger.priority_served > 0) == bool(on_time)


@pytest.mark.parametrize("sight", [1, 2])
def test_what_is_out_of_sight_reaches_neither_the_prompt_nor_the_expert(sight):
    env = LogiFlow(LogiFlow.Options(sight=sight))
    for game in played(3, "hard", range(40), env):
        turn, twin = game.turn(), game.fork()
        near = set(EXITS[turn.view.source])
        visible = near | {far for node in near for far in EXITS[node] if sight == 2}
        for node in set(NODES[7:]) - visible:
            twin.world.loads[node] += 40
            twin.world.disruptions[node] = Disruption(0.5, 1000)
        assert (twin.turn(), twin.render()) == (turn, game.render())


@pytest.mark.parametrize("change", [{"source_node": 11}, {"dest_node": 99}, {"shipment_volume": 1e9}, {"extra": 1}])
def test_an_invalid_move_costs_and_nothing_is_played_in_its_place(change):
    game, idle = ENV.game(5, "easy"), ENV.game(5, "easy")
    move = json.loads(ENV.scripts().expert(game.turn(), Random(0)))
    assert not game.play(json.dumps(move | change)).valid
    idle.idle()
    assert (game.now, game.world.loads) == (1, idle.world.loads)
    assert game.earned()["invalid"] < 0 == idle.earned()["invalid"]


def test_a_reason_is_not_paid_for():
    def earned(reason):
        game = ENV.game(5, "easy")
        assert game.play(json.dumps(json.loads(ENV.scripts().legal(game.turn(), Random(0))) | reason)).valid
        return game.earned()

    assert earned({"reasoning": "risk priority disruption " * 6}) == earned({})
