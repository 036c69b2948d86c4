"""The six steps, and what they share."""
