"""Makes ``builtin:airborne``, from simulated scans and real ones. Lengths are in metres."""
