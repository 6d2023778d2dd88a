"""Keeps the busiest experts on the GPU: a policy that knows no device, and a mover that makes no choice."""
