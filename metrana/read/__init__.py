"""From a question to SQL, and from its rows to a frame. `QueryClient` and `explain` both stand on this."""
