"""Building an engine, and checking it against the saved examples."""
