"""Finds out what a module computes, by running its own forward on a stand-in."""
