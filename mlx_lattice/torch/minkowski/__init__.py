"""MinkowskiEngine 0.5."""
