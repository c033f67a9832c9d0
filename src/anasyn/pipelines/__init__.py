"""From images to class energies: a lens, generators with their search, and a decision."""
