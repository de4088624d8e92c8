"""One small function per dialect op."""
