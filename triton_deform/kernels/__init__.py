"""Triton kernels and their launchers. Only `config` can be imported without Triton.

docs/kernels.md explains the design, and its glossary defines the words that these files use.
"""
