"""Comparisons of triton_deform with other implementations: error, time and peak memory."""
