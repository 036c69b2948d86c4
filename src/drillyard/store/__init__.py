"""Step outputs and their manifests."""

from drillyard.store.manifest import Manifest, digest_of
from drillyard.store.store import Store, open_store

__all__ = ["Manifest", "Store", "digest_of", "open_store"]
