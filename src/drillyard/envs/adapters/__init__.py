"""Tasks that were written for something else, behind the environment protocol."""
