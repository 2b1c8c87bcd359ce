"""The tiny random models that the bugs are made in."""
