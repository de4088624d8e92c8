"""A point cloud, and what its numbers mean. It knows no file format: that is ``io``."""
