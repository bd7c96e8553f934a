root: docs/index
subtrees:
  - caption: Start here
    entries:
      - file: docs/first-fit
      - file: docs/first-comparison
  - caption: Tutorials
    entries:
      - {file: notebooks/README, title: Where to begin}
      - {file: notebooks/trial, title: A cluster trial}
      - {file: notebooks/growth, title: A growth curve}
      - {file: notebooks/meta_analysis, title: A meta-analysis}
      - {file: notebooks/animal, title: An animal model}
      - {file: notebooks/many, title: Genes and power}
      - {file: notebooks/bayes, title: A Bayesian workflow}
      - {file: notebooks/nb2_slope, title: Counts with a random slope}
      - {file: notebooks/nonlinear, title: A nonlinear model}
      - {file: notebooks/joint_survival, title: A joint survival model}
      - {file: notebooks/compare, title: "Is Laplace good enough?"}
      - {file: notebooks/crossed, title: Crossed effects}
      - {file: notebooks/coverage, title: Intervals for effects}
      - {file: notebooks/quadrature, title: How quadrature works}
      - {file: notebooks/pytensor, title: Quadrature in PyTensor}
  - caption: How do I
    entries:
      - file: docs/lme4
      - file: docs/mgcv
      - file: docs/statsmodels
      - file: docs/files
      - file: docs/formulas
      - file: docs/smooths
      - file: docs/repeated
      - file: docs/relatives
      - file: docs/declaring
      - file: docs/tests
      - file: docs/means
      - file: docs/after-the-fit
      - file: docs/posterior
      - file: docs/integrators
      - file: docs/comparing
      - file: docs/many
      - file: docs/studies
      - file: docs/command
  - caption: Reference
    entries:
      - file: docs/api
      - file: docs/methods
      - file: docs/limits
      - file: docs/benchmarks
      - file: models/data/README
      - file: docs/architecture
      - file: CONTRIBUTING
      - file: CHANGELOG
