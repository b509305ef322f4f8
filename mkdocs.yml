# `make docs` builds this with Zensical.
site_name: abreast
docs_dir: build/manual # which `make docs` fills
use_directory_urls: false # so that site/index.html works with no server

extra_css: [docs/site.css]

theme:
  font: false
  features: [content.code.copy, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: lucide/moon, name: Switch to dark mode }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: lucide/sun, name: Switch to light mode }

markdown_extensions:
  - tables
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            force_inspection: true # a layer's constructor is made when its class is
            extensions: [docs/docstrings.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_", "!^tree_", "^__(call|add|getitem)__$"]
            heading_level: 3
            merge_init_into_class: true
            line_length: 80
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
      - docs/concepts.md
      - docs/errors.md
      - Example programs: examples/README.md
  - Guides:
      - Train and tune:
          - docs/training.md
          - docs/search.md
          - docs/sweep.md
          - docs/tables.md
          - docs/adapters.md
          - docs/checkpoints.md
      - Run at scale:
          - docs/maps.md
          - docs/packs.md
          - docs/memory.md
          - docs/planner.md
          - docs/devices.md
      - Write models:
          - docs/frameworks.md
          - docs/frameworks/flax.md
          - docs/frameworks/equinox.md
          - docs/frameworks/haiku.md
          - docs/layers.md
          - docs/many-members.md
          - docs/files.md
  - Reference:
      - Contents: docs/api.md
      - abreast:
          - Members and maps: docs/reference/members.md
          - fit and iterate: docs/reference/training.md
          - search and sweep: docs/reference/search.md
          - save and load: docs/reference/files.md
      - abreast.nn:
          - Layer, Model and Scope: docs/reference/models.md
          - Built-in layers: docs/reference/layers.md
          - Combinators: docs/reference/combinators.md
          - Transforms of a scope: docs/reference/transforms.md
          - Layers of many members: docs/reference/many-members.md
      - Other modules:
          - abreast.tabular: docs/reference/tables.md
          - abreast.models and LoRA: docs/reference/adapters.md
          - abreast.interop.haiku: docs/reference/haiku.md
      - docs/formats.md
  - Project:
      - docs/benchmarks.md
      - benchmarks/README.md
      - CHANGELOG.md
      - docs/architecture.md
      - CONTRIBUTING.md
