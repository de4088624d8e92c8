"""spconv 2.3."""
