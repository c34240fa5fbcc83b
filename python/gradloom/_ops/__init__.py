"""Typed wrappers of the core's ops, by family."""
