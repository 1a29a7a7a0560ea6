"""A steadytrain recipe that sorts points into classes."""
