"""What is known of particular libraries. registry.py lists those of models, and known_servers.py the servers."""
