"""Speed Up from an empty store: on steady work, over a mixed day, and against its rivals."""
