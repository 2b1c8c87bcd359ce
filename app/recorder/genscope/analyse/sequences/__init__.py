"""Which sequences a step's rows hold, what each goes on from, and which request it serves."""
