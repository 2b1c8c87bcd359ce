"""Evidence that does not depend on the run: its files, its library, and its model in other circumstances."""
