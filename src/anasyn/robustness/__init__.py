"""Attacks, their verifier, and the evaluation that combines them."""
