"""What Speed Up and Learn Auto Cache Profile share: one loop, one store and one plan cache."""
