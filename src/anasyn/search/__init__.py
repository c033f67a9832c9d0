"""The latent that redraws an image best."""
