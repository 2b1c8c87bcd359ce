"""Turns a step's evidence into its record. It makes no findings: those are the checker's."""
