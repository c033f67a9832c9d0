"""Which groups are asked to redraw an image, and what class follows."""
