"""Trees of files: import, diff, merge and export."""
