"""How traces are packed into rows, and how traces, text and video are read back."""
