"""Scores a model, or the files that it labelled, against true labels."""

from .partners import partners
from .scoring import Tally, merged, score_files, score_scans
from .terrain import TerrainError

__all__ = ["Tally", "TerrainError", "merged", "partners", "score_files", "score_scans"]
