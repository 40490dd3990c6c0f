"""The Session value: chunks, nodes, merging and projection. Nothing here talks to a store.

Start at `graph.py`, the value itself. `session.py` is its public face, and nothing else here
imports it but `loading.py`.
"""
