"""Triangles whose vertices are in pixels, with images that have their channels first.

These are the triangle ops in DRTK's layout. They have kernels of their own, because turning the
images round would cost more than the ops do.
"""
