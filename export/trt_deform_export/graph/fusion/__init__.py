"""Folding into each plugin node what surrounds it."""
