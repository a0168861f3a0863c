site_name: jax_deform
site_description: Deformable convolution and its relatives for JAX
site_dir: build/site
use_directory_urls: false  # So that the site opens from disk.

nav:
  - Getting started:
      - index.md
      - install.md
      - tutorial.md
  - Tasks:
      - layers.md
      - fine-tuning.md
      - blocks.md
      - pooling.md
      - warping.md
      - recipes.md
      - examples.md
  - Other libraries:
      - pytorch.md
      - map-coordinates.md
      - equinox-keras.md
  - Running and serving:
      - cuda.md
      - scaling.md
      - export.md
      - onnx.md
      - performance.md
      - benchmarks/results.md
      - benchmarks/other-cases.md
      - benchmarks/many-cores.md
  - Reference:
      - reference/index.md
      - reference/functions.md
      - reference/nnx.md
      - reference/linen.md
      - reference/haiku.md
      - reference/compat.md
      - reference/plot.md
      - operators.md
      - limits.md
      - Changelog: repository/CHANGELOG.md
  - For maintainers:
      - maintainers/development.md
      - maintainers/architecture.md
      - maintainers/cpu-kernels.md
      - maintainers/cuda-kernels.md
      - maintainers/gpu-check.md
      - maintainers/onnx-export.md
      - maintainers/benchmarks.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 2 }

hooks: [scripts/docs/repository_links.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/docs/layer_signatures.py]
            docstring_section_style: list
            members: [__call__, offsets, locations]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            line_length: 80
