"""What the data is: scales, series, attributes, limits and errors. No I/O, and not public."""
