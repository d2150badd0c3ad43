"""A graph opened for editing, its weights, and its files."""
