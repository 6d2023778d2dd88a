"""Routes, replayed through the server's own mover on a modelled machine, and through caches to compare it with."""
