"""Fusions: of a plugin node with the nodes around it, and of standard ops into new plugin nodes."""
