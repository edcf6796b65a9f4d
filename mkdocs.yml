site_name: tensorvitals
site_description: Vital signs for every layer of a PyTorch model, at every step.
use_directory_urls: false # so that site/index.html works without a server

theme:
  name: material
  font: false # the default fonts come from a CDN
  features: [content.code.copy, navigation.footer, navigation.sections]

nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - symptoms.md
  - Guides:
      - watching.md
      - nan.md
      - instabilities.md
      - audit.md
      - rl.md
      - distributed.md
      - trainers.md
      - logging.md
      - reading.md
      - dumps.md
      - profiling.md
      - extending.md
      - privacy.md
      - extras.md
  - Reference:
      - api.md
      - commands.md
      - format.md
      - how-it-works.md
      - benchmarks.md

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [src]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
