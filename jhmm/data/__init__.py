"""From data as people have it to rows that the engine takes, and back."""
