site_name: datjax
site_description: Domain-wise Adversarial Training and a domain generalisation benchmark, in JAX
strict: true
hooks: [docs/site_hooks.py] # paths below are the repository's, and the API pages are added
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, datjax, examples]

nav:
  - Home: README.md
  - Glossary: docs/glossary.md
  - The paper:
      - Running it: docs/paper.md
      - Results: docs/results.md
      - Proposition 1: docs/identities.md
      - From DomainBed: docs/domainbed.md
      - GPUs and clusters: docs/clusters.md
  - Your own JAX code:
      - Training steps: docs/steps.md
      - Losses: docs/losses.md
      - Your own algorithm or network: docs/extending.md
  - Your own data:
      - Tutorial, a risk model: docs/tutorial-table.md
      - Tutorial, images: docs/tutorial-images.md
      - Formats and limits: docs/own-data.md
      - Text: docs/text.md
      - Sound and signals: docs/sound.md
      - Regression: docs/regression.md
      - Splits: docs/protocols.md
      - From Python: docs/python.md
      - Predicting and exporting: docs/deploying.md
      - Adapting to a new site: docs/adapting.md
      - Thresholds and intervals: docs/decisions.md
      - When to trust a model: docs/trust.md
  - Any study:
      - Studies: docs/studies.md
      - Reports: docs/reports.md
      - Algorithms: docs/algorithms.md
      - Models: docs/models.md
      - Performance: docs/performance.md
  - Project:
      - Architecture: docs/architecture.md
      - Stored formats: docs/formats.md
      - Contributing: CONTRIBUTING.md
      - Changelog: CHANGELOG.md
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
