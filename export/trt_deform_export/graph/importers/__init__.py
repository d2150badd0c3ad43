"""Importing other projects' forms of the operators as plugin nodes, for `rewrite`.

`foreign` has their custom nodes, `grid_attention` and `gather_attention` their attention in
standard ops.
"""
