"""The work on one range of targets: its examples in order, and what it keeps of them."""
