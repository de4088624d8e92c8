"""``python -m mlx_lattice.cli``, which is how ``mlx.launch`` starts a rank."""

from . import main

raise SystemExit(main())
