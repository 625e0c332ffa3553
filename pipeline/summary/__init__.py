"""What a finished job says of itself: its metrics, its curves and its manifest."""
