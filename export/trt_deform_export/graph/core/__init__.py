"""A graph opened for editing, what is known of its tensors, and running parts of it."""
