"""The parts of `python -m bench.train_detector` and `python -m bench.train_bev`."""
