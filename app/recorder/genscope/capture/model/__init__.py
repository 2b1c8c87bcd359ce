"""A decoder's parts and inputs. Names only make a model cheap to watch; what it computes is the evidence."""
