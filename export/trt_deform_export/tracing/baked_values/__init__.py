"""Following, or else naming, the Python that a trace would freeze."""
