"""From a model and a corpus to scores: tasks, baselines and the grid."""
