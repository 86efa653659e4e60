# scripts/build_docs.sh gathers the pages and builds the site.
site_name: jaxsample
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, tables, toc]
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - docs/sampling.md
      - docs/serving.md
      - docs/training.md
      - docs/processors.md
      - docs/methods.md
      - docs/streaming.md
      - docs/grammars.md
      - docs/generation.md
      - docs/recipes.md
      - docs/watermark.md
      - docs/plots.md
  - Reference:
      - docs/parameters.md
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
  - Development:
      - docs/architecture.md
      - CONTRIBUTING.md
