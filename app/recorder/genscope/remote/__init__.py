"""The host's half of a session over ssh. It needs neither torch nor NumPy. core/ssh is the other half."""
