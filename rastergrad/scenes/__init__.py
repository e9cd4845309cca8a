"""Whole scenes, their files, and fitting them to photos."""
