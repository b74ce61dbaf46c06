"""Language models behind one interface: load, tokenize, capture."""
