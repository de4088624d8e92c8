"""Scores a model, or the files that it labelled, against true labels."""

from .partners import partners
from .scoring import Tally, score_files, score_scans

__all__ = ["Tally", "partners", "score_files", "score_scans"]
