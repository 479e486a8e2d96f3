site_name: metrana
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # it would load a script from the internet
hooks: [scripts/site_hooks.py]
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
            docstring_options: {returns_named_value: false, returns_multiple_items: false, warn_missing_types: false}
            filters: public
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
