"""Training on Lightning. This file imports nothing, so that the command line can read `settings` quickly."""
