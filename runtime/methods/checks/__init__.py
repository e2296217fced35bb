"""Running: one picture by several recipes, which Speed Up and Learn Auto Cache Profile share."""
