"""Holds ggml's graphs as plain data, and names and counts their stages. Start reading at `table.StageTable`."""
