"""llmtop's own decode loop, which produces steps from a model file."""
