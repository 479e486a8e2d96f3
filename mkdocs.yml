site_name: metrana
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # it would load a script from the internet
hooks: [scripts/site_hooks.py]
nav:
  - Home: index.md
  - Start:
      - Running a script: run.md
      - Concepts: concepts.md
      - Tutorial: tutorial.md
  - Find what broke:
      - Diagnosing a run: diagnose.md
      - Explaining a change: explain.md
      - The portal: portal.md
      - Watching and alerts: alerts.md
      - AI assistants: assistants.md
  - Record your trainer:
      - What every adapter records: integrations.md
      - Stable-Baselines3: stable-baselines3.md
      - Gymnasium and CleanRL: gymnasium.md
      - RLlib: rllib.md
      - rsl_rl and Isaac Lab: rsl-rl.md
      - JAX: jax.md
      - PettingZoo: pettingzoo.md
      - TorchRL: torchrl.md
      - TRL and verl: trl.md
      - Phantom: phantom.md
      - W&B's and TensorBoard's calls: wandb-tensorboard.md
      - Your own loop: rollouts.md
      - Writing an adapter: adapters.md
  - Record more:
      - Logging by hand: logging.md
      - Attributes and configs: attributes.md
      - Traces, text and video: traces.md
      - Summaries: summaries.md
      - Metrics of an environment: metrics.md
      - Histograms: histograms.md
      - Events: events.md
      - System metrics: system-metrics.md
      - Provenance: provenance.md
  - Query and compare:
      - Queries: queries.md
      - Ranking and comparing runs: runs.md
      - Selectors and filters: expressions.md
      - Plots: plots.md
      - Command line: cli.md
      - SQL: sql.md
      - JSON API: json-api.md
  - Keep and share runs:
      - Resuming and forking: resuming.md
      - Crashes, outages and backups: durability.md
      - Slurm and offline nodes: slurm.md
      - Postgres: postgres.md
      - A team's server: server.md
      - Import, export and copy: import-export.md
      - Tagging, renaming and deleting: housekeeping.md
      - Upgrading: upgrading.md
      - Changelog: CHANGELOG.md
  - Look inside:
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Storage: storage.md
      - Episode storage: episode-storage.md
  - API reference:
      - reference/logging.md
      - reference/queries.md
      - reference/diagnosis.md
      - reference/plots.md
      - reference/metrics.md
      - reference/transfer.md
      - reference/server.md
      - reference/trainers.md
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
