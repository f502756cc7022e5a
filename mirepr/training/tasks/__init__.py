"""A folder for each task, with its settings, its module and its function."""
