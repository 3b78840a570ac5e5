"""Keeps what is slow to make in Triton's cache folder, where other processes and later runs find it."""

import hashlib
import pickle
from pathlib import Path

from triton.runtime.cache import get_cache_manager


def cached_file(name, key, make):
    """The path of a file with the bytes that `make` returns. The text of `key` must hold all that they depend on."""
    cache = get_cache_manager(hashlib.sha256(str(key).encode()).hexdigest())
    return Path(cache.get_file(name) or cache.put(make(), name))


def cached(name, key, make):
    """The same for a Python value."""
    return pickle.loads(cached_file(name, key, lambda: pickle.dumps(make())).read_bytes())
