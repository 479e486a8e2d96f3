"""From the buffer to the store or the spool, on a background thread."""
