"""What `QueryClient.explain` returns. The calls themselves are methods of the client."""

from metrana.explain.explanation import Explanation

__all__ = ["Explanation"]
