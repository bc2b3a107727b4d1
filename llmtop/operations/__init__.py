"""The work that a command and its function in the Python API have in common."""
