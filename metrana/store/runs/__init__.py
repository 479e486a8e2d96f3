"""What happens to a whole run: delivery, resuming, rewinding, importing and deleting."""
