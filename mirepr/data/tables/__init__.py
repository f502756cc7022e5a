"""Tables of features, with their keys and labels."""
