"""Times one layer beside its device's limits. Both are measured in every round, since machines drift."""
