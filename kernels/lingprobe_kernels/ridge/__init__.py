"""Ridge systems of every cell, for every penalty."""
