"""Memory, read and written through the journal."""
