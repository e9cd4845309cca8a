"""How a camera sees the things in a scene."""
