"""ggml's graphs as plain data, and their stages and costs as pure functions of it. `stages.stages_of` is the way in."""
