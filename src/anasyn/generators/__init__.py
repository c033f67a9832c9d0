"""What a group of classes can draw, and what a drawing costs."""
