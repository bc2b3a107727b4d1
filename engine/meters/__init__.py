"""Reads what the system counts for a process and for the whole machine."""
