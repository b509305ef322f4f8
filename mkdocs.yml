site_name: abreast
docs_dir: build/manual # which `make docs` fills
use_directory_urls: false # so that site/index.html works with no server

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, toc: { permalink: true }]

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
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Tutorial: docs/tutorial.md
  - docs/recipes.md
  - examples/README.md
  - Manual:
      - docs/maps.md
      - docs/planner.md
      - docs/packs.md
      - docs/memory.md
      - docs/training.md
      - docs/search.md
      - docs/sweep.md
      - docs/tables.md
      - docs/checkpoints.md
      - docs/files.md
      - docs/layers.md
      - docs/many-members.md
      - docs/adapters.md
      - docs/devices.md
      - docs/frameworks.md
      - docs/frameworks/haiku.md
      - docs/frameworks/flax.md
      - docs/frameworks/equinox.md
  - Reference:
      - docs/api.md
      - Members and maps: docs/reference/members.md
      - Training: docs/reference/training.md
      - Search: docs/reference/search.md
      - Tables: docs/reference/tables.md
      - Files: docs/reference/files.md
      - Layers and models: docs/reference/models.md
      - Built-in layers: docs/reference/layers.md
      - Combinators: docs/reference/combinators.md
      - Transforms of a scope: docs/reference/transforms.md
      - Layers of many members: docs/reference/many-members.md
      - Adapters and pretrained models: docs/reference/adapters.md
      - Haiku: docs/reference/haiku.md
  - Project:
      - docs/benchmarks.md
      - CHANGELOG.md
      - docs/architecture.md
      - CONTRIBUTING.md
