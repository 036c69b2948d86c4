"""The lines of a prompt that a turn's answers choose among, such as the orders in a list."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from drillyard.envs.search.features import Field, fields_of, labelled_words


def valued_lines(lines: Sequence[str], values: Mapping[str, float]) -> dict[int, tuple[str, float]]:
    """By its place, each line's name and the value of the answers that choose it.

    The lines are those that one field of the best answer could name, if it could name several. A
    like line that no answer may choose counts as the worst.
    """
    by_field: dict[Field, list[float]] = defaultdict(list)
    for answer, value in values.items():
        for field in fields_of(answer):
            by_field[field].append(value)
    best = max(values, key=values.__getitem__)
    found = []
    for path in dict.fromkeys(field.path for field in fields_of(best) if field.path):
        named = {field.value: max(own) for field, own in by_field.items() if field.path == path}
        places = _places(lines, list(named))
        least = min(named.values())
        found.append({place: (name, named.get(name, least)) for place, name in places.items()})
    return max(found, key=len, default={})


def _places(lines: Sequence[str], names: Sequence[str]) -> dict[int, str]:
    """The first line with each name, if all have one of their own.

    A number must follow the same word in every line, since it may be an amount elsewhere.
    """
    by_label: dict[str, dict[str, int]] = defaultdict(dict)
    for place, line in enumerate(lines):
        for label, word in labelled_words(line):
            if word.isdigit() or word in names:
                by_label[label if word.isdigit() else ""].setdefault(word, place)
    for places in by_label.values():
        are_apart = len(set(places.values())) == len(places)
        if are_apart and len(names) > 1 and places.keys() >= set(names):
            return {place: name for name, place in places.items()}
    return {}
