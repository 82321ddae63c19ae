"""A fitted model: its predictions, metrics, file format and exports."""

import pkgutil

# Pickles of version 0.1.0 name these two classes by this path. `migrations` converts their state.
_PICKLED_CLASSES = {"Model": "model:Model", "Run": "migrations:PickledTuple"}


def __getattr__(name: str) -> type:
    if name not in _PICKLED_CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_PICKLED_CLASSES[name]}")
