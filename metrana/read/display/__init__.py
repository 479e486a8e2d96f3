"""HTML and SVG that need no script, library or style sheet. Notebooks and the report both show these."""
