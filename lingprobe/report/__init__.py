"""Results as tables, pictures and files."""
