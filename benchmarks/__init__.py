"""One module per published figure. Run each from the checkout: `python -m benchmarks.speed`."""
