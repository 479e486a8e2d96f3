"""The parts of the migration to format 0002. They import no live code, which may change after a release."""
