"""Radii within which the answer of an atlas cannot change. docs/atlas.md has the proofs."""
