"""Where steps keep their results: a folder or an S3 bucket."""

from drillyard.store.store import Store, open_store

__all__ = ["Store", "open_store"]
