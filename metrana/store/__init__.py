"""How the data is kept, on SQLite and on Postgres. Not public."""
