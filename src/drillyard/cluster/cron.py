"""Ordinary five-field cron, checked here because Kubeflow accepts a schedule that can never fire."""

import re
from calendar import monthrange
from dataclasses import dataclass

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_PART = re.compile(r"(?:\*|(\w{1,3})(?:-(\w{1,3}))?)(?:/(\d{1,2}))?", re.ASCII)
_LEAP_YEAR = 2028


@dataclass(frozen=True)
class _Field:
    title: str
    low: int
    high: int
    names: str = ""

    def values(self, text: str) -> set[int]:
        found: set[int] = set()
        for part in text.split(","):
            if not (match := _PART.fullmatch(part)):
                raise self._refusal(part)
            first, last, step = match.groups()
            start = self._number(first) if first else self.low
            stop = self._number(last) if last else start if first and not step else self.high
            if start > stop or int(step or 1) == 0:
                raise self._refusal(part)
            found |= set(range(start, stop + 1, int(step or 1)))
        return found

    def _number(self, word: str) -> int:
        if word in self.names.split():
            return self.low + self.names.split().index(word)
        if not word.isdigit() or not self.low <= int(word) <= self.high:
            raise self._refusal(word)
        return int(word)

    def _refusal(self, part: str) -> ValueError:
        return ValueError(f"its {self.title} is {part!r}. Use {self.low} to {self.high}, as in *, 1,5, 1-5 or */2.")


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    _Field("day of the week", 0, 7, "sun mon tue wed thu fri sat"),
)


def kubeflow_cron(cron: str) -> str:
    """The same times in Kubeflow's form: seconds come first, and Sunday is 0 only. Raises ValueError."""
    text = cron.strip().lower()
    fields = _SHORTHANDS.get(text, text).split()
    if len(fields) != len(_FIELDS):
        raise ValueError('it needs five fields: minute, hour, day, month and weekday. "0 2 * * *" is 02:00 each day.')
    fields[4] = re.sub(r"(?<!sun)-sun\b", "-7", fields[4])
    _, _, days, months, weekdays = (field.values(part) for field, part in zip(_FIELDS, fields, strict=True))
    # With both days and weekdays given, cron fires on either.
    if "*" in fields[4] and min(days) > max(monthrange(_LEAP_YEAR, month)[1] for month in months):
        raise ValueError("those months have no such day, so it would never run. Choose an earlier day.")
    if "*" not in fields[4] or "7" in fields[4]:
        fields[4] = ",".join(map(str, sorted({day % 7 for day in weekdays})))
    return " ".join(["0", *fields])
