"""The Metal sources. Each file is the body of one ``mx.fast.metal_kernel``."""
