"""The Apple GPU back end: launches of the sources in ``metal/``, behind a first-use check."""
