"""Triton kernels and their launchers. Only `config` can be imported without Triton."""
