"""The commands of `python -m triton_deform`, one for each file."""
