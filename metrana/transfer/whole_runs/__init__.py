"""Runs with all that they hold, as export and copy move them."""
