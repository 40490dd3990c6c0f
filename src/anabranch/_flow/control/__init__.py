"""Branches, deadlines, steps and questions: the effects that steer a workflow."""
