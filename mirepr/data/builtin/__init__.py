"""The data that mirepr draws or downloads by itself."""
