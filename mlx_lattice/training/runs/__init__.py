"""What a run is asked to do, its network and its folder."""
