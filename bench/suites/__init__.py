"""Each suite measures one part of lingprobe, and yields rows."""
