"""Fitting a texture to photos. `fit.py` is the way in, and `solver.py` holds the method."""
