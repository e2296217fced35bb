"""Storing: the files and plans that hold what was learned, and their older versions."""
