"""Cameras, the things that they see, and the renderers."""
