"""Each back end runs or lowers the same IR."""
