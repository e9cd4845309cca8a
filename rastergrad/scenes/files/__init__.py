"""Meshes, point clouds, images and captures on disk. File libraries load on first use."""
