"""How GRPO keeps finding answers to compare.

A model that has become sure of a poor answer gives flat groups, and no gradient can then bring
the other answers back. So the temperature rises until they are drawn again. It is the policy's own
temperature in the update too, which keeps that on-policy.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

#: The temperature rises by this factor after a step with so many flat groups, if one is stuck. It
#: stays while at least the smaller share is flat, and otherwise falls.
HEATING = 1.5
HEATS_FROM = 0.85
STAYS_FROM = 0.6
MOST_HEAT = 10.0
#: The rest of a training learns at the recipe's temperature, and with the form term.
HEATED_SHARE = 0.75
#: A flat group is stuck only if this share of its episodes give the very same answers.
ALIKE_SHARE = 0.75


def next_heat(step: Mapping[str, float]) -> float:
    """The factor on the recipe's temperature after a step with these metrics."""
    heat = step.get("heat", 1.0)
    is_stuck = any(count for name, count in step.items() if name.split("/")[-1] == "stuck_groups")
    if is_stuck and step["flat_share"] >= HEATS_FROM:
        return min(MOST_HEAT, heat * HEATING)
    if is_stuck and step["flat_share"] >= STAYS_FROM:
        return heat
    return max(1.0, heat / HEATING)


def are_alike(answers: Sequence[Hashable]) -> bool:
    return max(Counter(answers).values()) >= ALIKE_SHARE * len(answers)
