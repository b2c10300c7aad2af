"""Speed, strength and memory, each beside its target. Run one as `python -m benchmarks.NAME`."""
