"""A whole detector: a network with its preprocessing and its box decoding in one graph.

`whole` is the entry point. `settings` and `source` say how images are prepared, `heads` recognises
the outputs, `preprocess` and `postprocess` add the nodes, and `reference` does the same in NumPy.
"""
