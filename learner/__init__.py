"""The mathematics: families, update rules, kernels and metric sums. Arrays in, arrays out."""
