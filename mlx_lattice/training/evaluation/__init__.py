"""Scores a model, or the files that it labelled, against true labels."""

from .partners import partners
from .scoring import Tally, score_files, score_scans
from .terrain import TerrainError

__all__ = ["Tally", "TerrainError", "partners", "score_files", "score_scans"]
