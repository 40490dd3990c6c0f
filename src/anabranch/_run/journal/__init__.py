"""A run's journal: reading it, indexing it for the code that runs again, and adding to it."""
