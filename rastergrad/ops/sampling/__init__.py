"""Sampling: mip pyramids, and filtered lookups in them."""
