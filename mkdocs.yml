site_name: jhmm
strict: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorials/regimes.md
      - tutorials/panel.md
      - tutorials/network.md
  - Models:
      - data.md
      - models.md
      - families.md
      - regression.md
      - continuous.md
      - chains.md
      - tagging.md
      - trees.md
  - Using them:
      - queries.md
      - forecasts.md
      - training.md
      - constraints.md
      - random_effects.md
      - bayesian.md
      - checking.md
      - results.md
      - uses.md
      - saving.md
      - transforms.md
      - switching.md
      - from_r.md
      - extending.md
  - How it works:
      - equations.md
      - guarantees.md
      - performance.md
      - architecture.md
  - reference.md
exclude_docs: "*.py"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/examples_extension.py]
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
