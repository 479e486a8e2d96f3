from metrana.model.text import without_passwords as without_passwords
