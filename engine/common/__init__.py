"""What all parts of the engine share: errors, settings, files, the log and the child process."""
