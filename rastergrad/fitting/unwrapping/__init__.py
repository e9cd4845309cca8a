"""Laying a mesh out in a texture."""
