"""Reading glTF, and writing it as GLB."""
