"""The Lightning module and trainer, the run folder and the processes. It knows no task."""
