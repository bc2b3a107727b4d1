"""Where results, warnings and progress go. What a result looks like is decided in `llmtop.exports`."""
