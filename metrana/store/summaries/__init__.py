"""Episodes' summaries of observations and actions."""
