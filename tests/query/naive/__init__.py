"""A slow and obvious statement of what every query answers, on plain lists. It shares no logic with the package."""
