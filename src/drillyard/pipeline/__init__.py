"""The six steps, and the run that takes a recipe through them."""
