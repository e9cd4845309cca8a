"""Scenes, from the class itself to the built-in ones."""
