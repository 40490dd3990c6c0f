"""Runs: scopes, the journal of effects, budgets, events and what waits for a person."""
