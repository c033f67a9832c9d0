"""Files and names become images and labels."""
