"""The work behind `moe-plugin doctor`, `selftest` and `bench`."""
