"""Other projects' forms of the operators, as plugin nodes."""
