"""How much memory this process may use, and who shares it."""
