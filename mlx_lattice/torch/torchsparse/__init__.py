"""TorchSparse 2.1. Coordinates have the batch first, and count in each level's own cells."""
