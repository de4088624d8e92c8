"""From the points of a file to a network's input."""
