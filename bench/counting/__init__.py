"""The parts of `python -m bench.counts`."""
