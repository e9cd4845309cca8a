"""Recovering a scene from pictures of it."""
