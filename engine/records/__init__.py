"""What is measured, as plain data, and the files that hold it. This is the lowest layer of the engine."""
