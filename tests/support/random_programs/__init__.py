"""Seeded random programs, as source text that both gradloom and PyTorch can run. A failure prints its program."""
