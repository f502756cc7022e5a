"""Collections of images: where they come from, how they are read, and their random views."""
