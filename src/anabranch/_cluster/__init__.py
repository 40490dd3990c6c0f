"""Runs on many machines. Temporal decides who works; the store holds all that they do.

A worker that is given a branch only fills the journal for that branch's scope. Its parent then
executes the branch again from that journal, so results, their types and exceptions never travel.
"""
