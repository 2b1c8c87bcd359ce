"""Which positions a step really applied."""
