"""The probe: a C library that times ggml inside another program, and the code that turns its output into records."""
