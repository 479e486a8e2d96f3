"""From a logging call to the buffer, on the thread that makes the call."""
