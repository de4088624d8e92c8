"""Labels scans of any size."""
