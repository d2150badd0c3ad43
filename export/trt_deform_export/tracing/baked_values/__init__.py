"""Values that a trace would bake into the graph: it computes them instead, or names their line."""
