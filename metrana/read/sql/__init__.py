"""Builders of the SQL statements behind `QueryClient`. Reach them through `client.sql`."""
