"""The view as chat messages, the schema of a move, and the picture for a terminal."""

from drillyard.envs.actions import object_schema
from drillyard.envs.logiflow import network
from drillyard.envs.logiflow.view import NodeView, View
from drillyard.envs.logiflow.world import World
from drillyard.envs.protocol import Message, Schema

MAX_REASON_CHARACTERS = 160
BAR_CELLS = 10

_RULES = (
    "You route freight to shops on time. Send the truck from the source to one listed node. "
    "Disruptions and loads delay freight. Answer in JSON with {keys} (10 or 20)."
)
_TIERS = {
    "suppliers": network.SUPPLIERS,
    "warehouses": network.WAREHOUSES,
    "distribution": network.DISTRIBUTORS,
    "retail": network.RETAILERS,
}


def messages(view: View, reasoning: bool) -> tuple[Message, ...]:
    keys = f"{'reasoning, ' if reasoning else ''}source_node, dest_node and shipment_volume"
    due = f"due in {view.due_in}" if view.due_in >= 0 else "overdue"
    priority = "" if view.priority_for is None else f", priority for shop {view.priority_for}"
    lines = [f"Source {view.source}: {view.waiting} units, {due}{priority}"]
    for near in view.exits:
        onward = f", leads to {' and '.join(map(str, network.EXITS[near.node]))}" if view.beyond else ""
        lines.append(f"Load {_state(near)}{onward}")
    lines += [f"Further on, load {_state(far)}" for far in view.beyond]
    return {"role": "system", "content": _RULES.format(keys=keys)}, {"role": "user", "content": "\n".join(lines)}


def _state(view: NodeView) -> str:
    # The facts precede the id: a causal model copies the id, and can only have attached to it what came before.
    return f"{view.load_percent}%, {'disrupted' if view.disrupted else 'open'}: node {view.node}"


def move_schema(source: int, reasoning: bool) -> Schema:
    reason = {"reasoning": {"type": "string", "maxLength": MAX_REASON_CHARACTERS}} if reasoning else {}
    return object_schema(
        **reason,
        source_node={"const": source},
        dest_node={"enum": list(network.EXITS[source])},
        shipment_volume={"enum": list(network.TRUCK_VOLUMES)},
    )


def picture(world: World, view: View) -> str:
    visible = {view.source, *(seen.node for seen in view.exits + view.beyond)}

    def cell(node: int) -> str:
        if node not in visible:
            return f"{node:>2} {'?' * BAR_CELLS}      "
        filled = min(BAR_CELLS, round(BAR_CELLS * world.loads[node] / network.CAPACITY[node]))
        marks = ("T" if node == view.source else " ") + ("!" if node in world.disruptions else " ")
        return f"{node:>2} {'█' * filled}{'·' * (BAR_CELLS - filled)} {world.loads[node]:>3}{marks}"

    ledger = world.ledger
    header = f"step {world.now}/{world.level.steps}   delivered {ledger.delivered}   on time {ledger.on_time}"
    rows = [f"{tier:<13}{' '.join(map(cell, nodes))}".rstrip() for tier, nodes in _TIERS.items()]
    return "\n".join([header, *rows, "T truck   ! disrupted   ? out of sight"])
