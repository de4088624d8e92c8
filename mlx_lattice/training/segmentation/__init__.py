"""Labelling points, as a task for the loop."""
