"""What every kind of GPU has in common: the interface of a back end, and all that is written once over it."""
