"""What any part of the recorder may need. Nothing here knows of models, or imports torch."""
