"""Models. Each says how it is a chain, and gets every query and trainer from that."""
