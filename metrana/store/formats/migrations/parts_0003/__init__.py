"""The parts of format 0003. Each only adds tables and indexes."""
