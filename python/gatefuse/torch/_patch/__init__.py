"""Runs a model's own MLP modules on gatefuse: find them (forms), try them (probe), swap (api)."""
