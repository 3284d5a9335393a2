"""From data as people have it to the lanes that the recursions run on, and back."""
