"""What a user would run in place of lingprobe, written to be as fast as such code reasonably gets."""
