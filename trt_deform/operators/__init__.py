"""What each plugin node takes and computes, in NumPy alone."""
