"""One layer of experts in moe-plugin and in its peers, on the same weights, routes and threads."""
