"""What ``mlx-lattice bench`` and ``tune`` time on the user's machine. Internal."""
