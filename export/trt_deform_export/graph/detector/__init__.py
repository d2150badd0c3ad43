"""A whole detector: the steps before and after a network, in its graph."""
