"""Validated settings, and the built-in recipes."""

from drillyard.recipe.loading import builtin_recipes, load_recipe
from drillyard.recipe.settings import Recipe

__all__ = ["Recipe", "builtin_recipes", "load_recipe"]
