"""What Python and machine code share: the Numba cache, records, addresses and random streams."""
