"""One file per primitive: its problem, and its functions in `ops`."""
