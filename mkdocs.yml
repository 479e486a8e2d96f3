site_name: metrana
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # it would load a script from the internet
hooks: [scripts/site_hooks.py]
nav:
  - Start:
      - index.md
      - concepts.md
      - tutorial.md
  - Trainers:
      - run.md
      - integrations.md
      - wandb-tensorboard.md
      - rllib.md
      - stable-baselines3.md
      - gymnasium.md
      - rsl-rl.md
      - jax.md
      - pettingzoo.md
      - torchrl.md
      - trl.md
      - phantom.md
      - metrics.md
      - adapters.md
  - Logging:
      - logging.md
      - rollouts.md
      - attributes.md
      - traces.md
      - summaries.md
      - histograms.md
      - system-metrics.md
      - provenance.md
      - durability.md
      - slurm.md
  - Reading:
      - diagnose.md
      - explain.md
      - alerts.md
      - queries.md
      - runs.md
      - selectors.md
      - expressions.md
      - plots.md
      - portal.md
      - cli.md
      - json-api.md
      - sql.md
      - assistants.md
  - Stores:
      - postgres.md
      - server.md
      - import-export.md
      - housekeeping.md
      - upgrading.md
      - Changelog: CHANGELOG.md
  - API reference:
      - reference/logging.md
      - reference/queries.md
      - reference/diagnosis.md
      - reference/plots.md
      - reference/metrics.md
      - reference/transfer.md
      - reference/server.md
      - reference/trainers.md
  - Inside:
      - benchmarks.md
      - architecture.md
      - storage.md
      - episode-storage.md
markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/package]
          options:
            docstring_options:
              returns_named_value: false
              returns_multiple_items: false
              warn_missing_types: false
              warn_unknown_params: false  # arguments that go together share one entry
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
