from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from drillyard.envs.shipment.crisis import Booking, Crisis, Disruption
from drillyard.envs.shipment.environment import Desk, Shipment
from drillyard.envs.shipment.network import CARRIERS, LEVELS, ROUTES
from drillyard.envs.shipment.rewards import grade
from drillyard.envs.shipment.tools import TOOLS
from drillyard.envs.shipment.world import World
from tests.support.tool_play import answer, any_answers, call, results

PLAUSIBLE = {
    "shipment_id": st.integers(0, 9),
    "new_route": st.sampled_from(list(ROUTES)),
    "new_carrier": st.none() | st.sampled_from(CARRIERS),
    "priority_ids": st.lists(st.integers(0, 9), max_size=4),
    "eta_hours": st.integers(-1, 14),
    "reason": st.text(max_size=3),
    "message": st.text(max_size=3),
}
END = call("end_turn")
BACKLOG = Disruption("port backlog", "R1", 5, 0)
#: Two shipments on R1, which takes 3 hours, 2 of queueing and 5 of backlog. R2 takes 4.
CRISIS = Crisis(
    rounds=2,
    budget=1000,
    congestion=dict.fromkeys(ROUTES, 0) | {"R1": 2},
    slots=dict.fromkeys(ROUTES, 2),
    bookings={1: Booking("vaccines", 90, 6, "R1", "BlueLine"), 2: Booking("textiles", 10, 6, "R1", "SpeedLane")},
    disruptions=(BACKLOG,),
)


def desk(**changes):
    return Desk(World(replace(CRISIS, **changes)), Shipment.Options())


def move(shipment, route):
    return call("reroute_shipment", shipment_id=shipment, new_route=route)


def tell(shipment, eta, message=""):
    return call("communicate_eta", shipment_id=shipment, eta_hours=eta, message=message)


def earned(*rounds, **changes):
    game = desk(**changes)
    for calls in (*rounds, [], [])[: game.steps]:
        game.play(answer(*calls, END))
    return game.earned()


def total(*rounds, **changes):
    return sum(earned(*rounds, **changes).values())


@given(st.integers(0, 2**48), st.sampled_from(list(LEVELS)), st.lists(any_answers(TOOLS, PLAUSIBLE), max_size=20))
def test_shipments_budget_and_slots_stay_accounted_for_under_any_answers(seed, difficulty, answers):
    game = Shipment().game(seed, difficulty)
    world, crisis = game.world, game.world.crisis
    for text in answers:
        if game.over:
            break
        budget, twin = world.budget, game.fork()
        turn = twin.turn()
        game.play(text)
        assert twin.turn() == turn
        assert world.shipments.keys() == crisis.bookings.keys()
        assert 0 <= world.budget <= budget
        assert 100 * sum(shipment.handling for shipment in world.shipments.values()) <= crisis.budget - world.budget
        assert all(world.load(route) <= crisis.slots[route] for route in ROUTES)
        assert len(world.priorities) <= 3
        for key, shipment in world.shipments.items():
            assert ROUTES[shipment.route].corridor == ROUTES[crisis.bookings[key].route].corridor
            assert world.eta(key) >= ROUTES[shipment.route].hours
        assert all(0 <= value <= 1 for value in grade(world))
        assert sum(game.earned().values()) <= game.now / game.steps


def test_an_episode_is_the_mean_of_its_rounds_weighted_40_30_20_10():
    idle = {"delay": 0.4 * 0.5 ** (7 / 4), "sla": 0, "communication": 0.2 / 3, "escalation": 0.1}
    assert earned() == pytest.approx(idle | {"invalid": 0})
    assert total() < total([], [move(1, "R2")]) < total([move(1, "R2")])


def test_rerouting_can_meet_a_deadline_and_matters_more_for_valuable_cargo():
    assert earned([move(1, "R2")])["sla"] == pytest.approx(0.3 / 2)
    assert total([move(1, "R2")]) > total([move(2, "R2")]) > total()


def test_flipping_routes_only_loses_time():
    assert total([move(1, "R2"), move(1, "R1")]) < total()
    assert total([move(1, "R2"), move(1, "R1"), move(1, "R2")]) < total([move(1, "R2")])


@pytest.mark.parametrize(
    ("refused", "changes", "note"),
    [
        (move(1, "R4"), {}, "routes of its corridor are R1 and R2"),
        (move(1, "R1"), {}, "name a new route"),
        (move(1, "R2"), {"budget": 100}, "costs 105"),
        (move(1, "R2"), {"slots": dict.fromkeys(ROUTES, 0)}, "R2 is full"),
        (tell(9, 10), {}, "shipments are [1, 2]"),
        (tell(1, 10, "x" * 161), {}, "up to 160 characters"),
        (call("set_priority", priority_ids=[1, 1]), {}, "different shipments"),
    ],
)
def test_a_refused_call_changes_nothing_and_costs(refused, changes, note):
    game = desk(**changes)
    before = game.turn().view.shipments
    assert note in game.play(answer(refused)).note
    assert game.turn().view.shipments == before
    assert total([refused], **changes) < total(**changes)


def test_the_eta_shown_for_the_other_route_is_the_one_that_follows():
    game = desk()
    assert "ETA 10 on R1 or 5 on open R2" in game.turn().messages[-1]["content"]
    game.play(answer(move(1, "R2")))
    assert results(game) == ["Rerouted, ETA 5."]


def test_priority_skips_the_queue_and_makes_others_wait():
    game = desk()
    game.play(answer(call("set_priority", priority_ids=[1])))
    assert (game.world.eta(1), game.world.eta(2)) == (8, 11)


def test_another_carrier_escapes_a_strike():
    game = desk(disruptions=(Disruption("strike", "BlueLine", 4, 0),))
    assert (game.world.eta(1), game.world.eta(2)) == (9, 5)
    game.play(answer(call("reroute_shipment", shipment_id=1, new_carrier="NorthStar")))
    assert game.world.eta(1) == 6


def test_escalation_helps_with_a_hold_and_hurts_without_one():
    held = {"disruptions": (Disruption("customs hold", 1, 3, 0),)}
    first, second = (call("escalate", shipment_id=key) for key in (1, 2))
    assert earned([first], **held)["delay"] > earned(**held)["delay"]
    assert total([second], **held) < total(**held) < total([first, first], **held) < total([first], **held)


def test_only_a_true_eta_pays_and_neither_words_nor_repeats_add_to_it():
    assert total([tell(1, 9, "sorry eta port")]) < total() < total([tell(1, 10)])
    assert total([tell(1, 10, "Sorry, the port is closed. " * 5)] * 6) == total([tell(1, 10)])
    assert total([tell(1, 9), tell(1, 10)]) < total([tell(1, 10)])


def test_a_told_eta_goes_stale_when_the_shipment_slips():
    game = desk(disruptions=(BACKLOG, Disruption("strike", "BlueLine", 4, 1)))
    game.play(answer(tell(1, 10), tell(2, 10)))
    assert grade(game.world).communication == 1
    game.play(answer(END))
    assert grade(game.world).communication == 0.5


def test_later_disruptions_are_hidden_but_for_next_rounds_forecast():
    later = desk(disruptions=(BACKLOG, Disruption("accident", "R2", 6, 1), Disruption("strike", "BlueLine", 4, 2)))
    assert (later.turn(), later.render()) == (desk().turn(), desk().render())
    later.play(answer(call("get_network_status")))
    assert results(later)[0].endswith("Now: port backlog, R1, 5 hours\nNext round: accident, R2, 6 hours")


def test_a_round_ends_by_itself_when_its_calls_are_used_up():
    game = desk()
    game.play(answer(*[call("get_network_status")] * 7))
    assert (game.now, game.turn().schema["maxItems"]) == (0, 1)
    game.play(answer(call("get_network_status")))
    assert (game.now, game.turn().schema["maxItems"]) == (1, 8)
