"""Rotary positions for the queries and keys of one token."""
