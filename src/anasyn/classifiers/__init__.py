"""Which groups are asked, and what class follows. Classifiers never train themselves."""
