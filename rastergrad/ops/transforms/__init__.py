"""Transforms: points from one space to another."""
