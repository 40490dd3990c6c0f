"""The Session value: chunks, nodes, merging and projection. Nothing here does I/O."""
