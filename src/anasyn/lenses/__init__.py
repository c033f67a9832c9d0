"""What of an image is compared with the drawings."""
