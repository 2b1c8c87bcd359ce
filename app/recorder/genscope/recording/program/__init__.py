"""Records a whole program: its launch, its child processes, its servers and its exits."""
