"""Logging for reinforcement learning: every step of every environment, in a database you own."""

import pkgutil

# `metrana.callbacks` and `metrana.integrations` live beside this package in a checkout.
__path__ = pkgutil.extend_path(__path__, __name__)
