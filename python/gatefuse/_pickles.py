"""Pickles name a class by its public module, so that the private ones are free to move.

The price is that `inspect.getsource` does not find these classes.

Pickles of release 0.1 name private modules. tests/release loads one of each kind.
"""

# Each class with its private name, which is what such a pickle has.
RELEASED_NAMES: list[tuple[type, str]] = []


def publish(package: str, *classes: type) -> None:
    for each in classes:
        RELEASED_NAMES.append((each, f"{each.__module__}.{each.__qualname__}"))
        each.__module__ = package
