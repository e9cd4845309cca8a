"""The building blocks of portable code."""
