"""Frames, periodic cells and neighbour searches."""
