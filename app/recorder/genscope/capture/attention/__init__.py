"""What attention was handed, wherever and however it is computed."""
