"""Benchmarks of gradloom against its peers. Run them from the top of the checkout."""
