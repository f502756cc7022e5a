"""Handing an encoder over to programs that do not have mirepr."""
