"""llama.cpp as an engine, through the C API that llama-cpp-python binds."""
