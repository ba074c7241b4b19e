site_name: datjax
site_description: Domain-wise Adversarial Training and a domain generalisation benchmark, in JAX
strict: true
hooks: [docs/site_hooks.py] # paths below are the repository's, and the API pages are added
watch: [README.md, CONTRIBUTING.md, datjax, examples]

nav:
  - Home: README.md
  - Tutorials:
      - Images: docs/tutorial-images.md
      - A table: docs/tutorial-table.md
      - A new site: docs/adapting.md
      - From Python: docs/python.md
      - From DomainBed: docs/domainbed.md
  - Data:
      - Your own: docs/own-data.md
      - Regression: docs/regression.md
      - Benchmarks and images: docs/data.md
  - Training:
      - Studies: docs/studies.md
      - Splits: docs/protocols.md
      - Reports: docs/reports.md
      - Algorithms: docs/algorithms.md
      - Models: docs/models.md
      - Extending: docs/extending.md
      - Clusters: docs/clusters.md
  - Using a model:
      - Deploying: docs/deploying.md
      - When to trust it: docs/trust.md
  - The pure core:
      - Losses: docs/losses.md
      - Identities: docs/identities.md
  - Measurements:
      - Results: docs/results.md
      - Performance: docs/performance.md
  - Project:
      - Architecture: docs/architecture.md
      - Stored formats: docs/formats.md
      - Contributing: CONTRIBUTING.md
  - Reference:
      - Names and commands: docs/reference.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # they would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"/]+' # so that `fit` finds `datjax.fit(x)`
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            filters: public
            heading_level: 1
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
