"""Self-contained pages: no script, and nothing to fetch. Python places things, and the templates mark them up."""
