# Shortens the build of llama.cpp for the tests. CMake reads this file just after llama.cpp's project() call.

# llama-cpp-python forces this option on in the cache, and never loads the library. A plain variable hides the cache's.
set(LLAMA_BUILD_COMMON OFF)

# An RPC server on loopback is a real device for the tests of the llama.cpp engine.
set(GGML_RPC ON CACHE BOOL "ggml: use RPC" FORCE)

# libllama only loads models and lays out graphs. The arithmetic is in ggml, which keeps its -O3.
# The call is deferred because the target does not exist yet.
cmake_language(DEFER CALL target_compile_options llama PRIVATE -O1)
