"""A model of MLX's cache of Metal buffers."""

_PAGE = 2**14


class BufferCache:
    def __init__(self) -> None:
        self._free: list[int] = []  # the longest unused first

    def serve(self, sizes: list[int], limit: int) -> int:
        """The bytes that are made anew for buffers that are all freed together afterwards."""
        held, new = [], 0
        for size in sizes:
            wanted = size + -size % _PAGE if size > _PAGE else size
            fits = [own for own in self._free if wanted <= own < wanted + min(wanted, 2 * _PAGE)]
            if fits:
                self._free.remove(min(fits))
            else:
                new += wanted
            held.append(min(fits, default=wanted))
        self._free += held
        while sum(self._free) > limit:
            del self._free[0]
        return new
