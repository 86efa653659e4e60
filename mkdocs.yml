# Zensical reads this file. scripts/build_docs.sh gathers the pages and runs it.
site_name: jaxsample
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { returns_multiple_items: false, returns_named_value: false, warn_missing_types: false }
            extensions: [scripts/docs_extension.py]
            filters: ["!^_", "^__call__$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 100
            docstring_section_style: list
            show_labels: false
            show_bases: false
            show_source: false
            show_root_toc_entry: false
            show_symbol_type_toc: true
nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - docs/sampling.md
      - docs/serving.md
      - docs/training.md
      - docs/rollouts.md
      - docs/processors.md
      - docs/methods.md
      - docs/streaming.md
      - docs/chat.md
      - docs/grammars.md
      - docs/json.md
      - docs/generation.md
      - docs/recipes.md
      - docs/watermark.md
      - docs/plots.md
  - Reference:
      - docs/parameters.md
      - docs/requests.md
      - docs/model-defaults.md
      - docs/storing.md
      - docs/glossary.md
      - docs/limits.md
      - docs/comparison.md
      - docs/vllm.md
      - docs/performance.md
      - docs/accelerators.md
      - docs/draw.md
      - docs/methods-spec.md
      - Test data: tests/data/README.md
  - API:
      - jaxsample: docs/api/jaxsample.md
      - processors: docs/api/processors.md
      - reference: docs/api/reference.md
      - plot: docs/api/plot.md
      - demo: docs/api/demo.md
  - CHANGELOG.md
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md
