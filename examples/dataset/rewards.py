"""Reward functions as TRL's GRPOTrainer takes them. Other columns arrive as keyword arguments."""

TEAMS = ("billing", "delivery", "returns", "account")


def right_team(completions, team, **kwargs):
    return [float(text.strip().lower() == wanted) for text, wanted in zip(completions, team, strict=True)]


def names_a_team(completions, **kwargs):
    return [float(text.strip().lower() in TEAMS) for text in completions]


def names_the_capital(completions, capital, **_):
    return [float(city.lower() in text.lower()) for text, city in zip(completions, capital, strict=True)]
