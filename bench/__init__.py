"""Benchmarks of triton_deform beside its peers. Run `python -m bench --help`."""
