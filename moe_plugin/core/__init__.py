"""Weights, activations and routes, with the float64 reference: what a layer computes, on no particular device."""
