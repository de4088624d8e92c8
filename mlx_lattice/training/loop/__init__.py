"""The training loop, which knows nothing of scans."""
