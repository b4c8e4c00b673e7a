site_name: polars-cyclic
site_description: Effects, seasonal curves and forecasts for recurring events, as a Polars plugin
theme:
  name: readthedocs
  highlightjs: false

nav:
  - Quick start: index.md
  - Choosing a model: models.md
  - Guides:
      - Data engineer: data-engineer.md
      - Reliability engineer: intensity.md
      - Epidemiologist: epidemiologist.md
      - Coming from R or SurPyval: from-other-tools.md
  - Topics:
      - Time and exposure: time.md
      - Data checks: data-checks.md
      - Forecasts: forecasts.md
      - Periodic terms and regression: periodic.md
      - The mean cumulative function: mean-function.md
      - Strata and proportionality: strata.md
      - Frailty: frailty.md
      - Terminal events: terminal-events.md
      - Time covariates: time-covariates.md
      - Charts: plots.md
      - Saving models: saving.md
      - Large data: scale.md
  - Reference:
      - API: api.md
      - Methods: methods.md
      - Validation: validation.md
      - Performance: performance.md
      - Limits: limits.md

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
