"""Running an engine, and the memory and streams that takes."""
