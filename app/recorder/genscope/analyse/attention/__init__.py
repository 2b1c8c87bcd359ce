"""Which keys each query read, in the slots of its own sequence."""
