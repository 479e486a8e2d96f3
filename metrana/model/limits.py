"""The stated limits on what is written. Names that are indexed must fit Postgres's 2,700-byte index entry."""

MAX_POSITION = 2**53  # an episode or a step: up to here, a float holds every integer
MAX_SCOPE_NAME_LENGTH = 100  # a workspace or a project
MAX_RUN_NAME_LENGTH = 400
MAX_NAME_LENGTH = 512  # a metric, an environment, a label's key or value, an attribute's path
MAX_LABELS = 32
MAX_SERIES_PER_RUN = 100_000
MAX_ATTRIBUTE_LENGTH = 1_000_000
MAX_ATTRIBUTE_NESTING = 32
