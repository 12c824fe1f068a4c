"""The part of `python -m bench` that holds results against the project's targets."""
