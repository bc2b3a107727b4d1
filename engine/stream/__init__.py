"""Carries records from a producer to the recording and to the app, and commands back."""
