"""Sparse4D and its descendants, such as SparseDrive."""
