"""SGLang: its scheduler's requests, its model runner, and the slots of its radix cache."""
