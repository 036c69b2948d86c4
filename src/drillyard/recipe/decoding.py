"""How a model's answers are sampled, in training, evaluation and serving alike."""

from drillyard.recipe.section import Section


class DecodingSettings(Section):
    grammar: bool = True
