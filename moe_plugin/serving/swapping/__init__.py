"""Keeps the busiest experts on the GPU: a forecast of routes, a policy that weighs swaps, and a mover with a budget."""
