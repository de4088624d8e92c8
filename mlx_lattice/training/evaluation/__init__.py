"""Scores a model, or the files that it labelled, against true labels."""
