"""What can be learnt about a graph without changing it."""
