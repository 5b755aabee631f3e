"""Tells the library's refusals from the errors of a model's own hooks and layers."""


class RefusedCall(Exception):
    """The module's own forward runs then. It knows better, or has an error of its own."""
