"""The published package's padding, managers, keys and relations, over plain coordinate sets.

Nothing below this package knows of them, and no op does: they exist only where a caller gives or
asks for them.
"""
